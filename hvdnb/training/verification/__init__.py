"""`hvdnb.verify`: a few steps of the user's model, distributed and as one process."""
