"""A worker process: it runs jobs, and keeps the ranks from waiting for each other forever."""
