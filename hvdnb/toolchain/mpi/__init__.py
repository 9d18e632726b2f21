"""Finds an MPI, and knows how each kind is launched."""
