"""`hvdnb bench`. `models` and `on_workers` run on the workers, and the rest beside the user."""
