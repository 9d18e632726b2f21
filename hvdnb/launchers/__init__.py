"""The ways to get hosts and start one agent on each. `table` lists them."""
