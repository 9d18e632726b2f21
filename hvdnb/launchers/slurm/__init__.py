"""Starts the agents in a Slurm job."""
