"""Starts the agents in Kubernetes pods."""
