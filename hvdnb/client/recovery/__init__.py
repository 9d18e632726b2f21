"""Carries the workers' variables over to new workers, after a death or for a resize."""
