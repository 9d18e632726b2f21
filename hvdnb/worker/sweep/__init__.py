"""A sweep's trials on a worker. During one, the worker's group of ranks is its whole world."""
