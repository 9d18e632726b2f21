"""A worker's part in carrying variables over to new workers, after a death or for a resize."""
