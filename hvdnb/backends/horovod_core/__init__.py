"""What the back ends with Horovod share. Each gives these classes its binding's `mpi_ops`."""
