"""pdb on a worker, with the notebook as its terminal."""
