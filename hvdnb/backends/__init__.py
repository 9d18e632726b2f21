"""What a worker can load beside MPI. Each module or package here is one back end."""
