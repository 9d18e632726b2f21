"""Sweeps: the notebook hands out trials, and each group of ranks takes the next as it comes free."""
