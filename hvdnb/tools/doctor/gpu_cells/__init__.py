"""The cells that `hvdnb doctor --gpu` runs, with the same names for each framework."""
