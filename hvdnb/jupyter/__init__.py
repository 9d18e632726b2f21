"""What runs in Jupyter: the magics and their widget, and the sidebar's server."""
