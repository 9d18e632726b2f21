"""Combines the ranks' gradients, and applies them."""
