"""Sweeps: each group of ranks gets the next trial from the notebook as it comes free."""
