"""Examines an environment and a cluster. `gather` collects facts, and `judge` rules on them."""
