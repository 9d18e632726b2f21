"""Run by mpiexec on two ranks, as a script: one allreduce, started as hvdnb's workers start."""

import os
import sys


def main() -> None:
    from mpi4py import MPI  # isort: skip
    import horovod.tensorflow as hvd
    import tensorflow as tf

    # Handing one MPI's communicator to another would crash without a word.
    with open("/proc/self/maps", encoding="utf-8") as maps:
        files = {line.split(maxsplit=5)[-1].strip() for line in maps}
    libraries = [f for f in files if os.path.basename(f).startswith(("libmpi.so", "libmpich.so"))]
    if len(libraries) > 1:
        sys.exit(f"error: Horovod and mpi4py use different MPIs: {sorted(libraries)}")
    if "--nccl" in sys.argv and not hvd.nccl_built():
        sys.exit("error: this Horovod was built without NCCL")

    hvd.init(MPI.COMM_WORLD)
    total = float(hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum))
    if (hvd.size(), total) != (2, 3.0):
        sys.exit(f"error: a world of {hvd.size()} summed 1 and 2 to {total}")
    hvd.shutdown()


if __name__ == "__main__":
    main()
