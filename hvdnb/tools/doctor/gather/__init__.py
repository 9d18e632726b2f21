"""Collects facts about the host that it runs on, and draws no conclusions."""
