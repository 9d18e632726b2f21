"""Remedies for the texts that failed imports and crashes leave behind."""

import re

_REBUILD = "Run `hvdnb setup --force` to compile it anew"

# The first match wins, so causes come before the errors that wrap them.
_HINTS = {
    r"version [`'\"]?((?:GLIBCXX|CXXABI)_[\d.]+)['\"]? not found": (
        "The libstdc++ that was loaded is older than the compiler's, and lacks {0}. Load that "
        "compiler's module (--module gcc), put the folder of its libstdc++.so.6 on "
        "LD_LIBRARY_PATH, or in a conda environment update libstdcxx-ng."
    ),
    r"version [`'\"]?GLIBC_(\w[\w.]*)['\"]? not found": (
        "A library needs glibc {0}, which is newer than this system's. Install the environment "
        "and run `hvdnb setup` on the oldest system that is to run it, or bring a newer system "
        "along with --container."
    ),
    r"SIGILL|Illegal instruction|\bsignal 4\b|compiled to use \w+ instructions, but": (
        "A library uses instructions that this CPU lacks. TensorFlow's wheels need AVX: use "
        "another host, or a TensorFlow built for this CPU. If Horovod was built on a newer CPU, "
        "run `hvdnb setup` on the oldest, or with HOROVOD_BUILD_ARCH_FLAGS=-mavx."
    ),
    r"undefined symbol: ((?:P?MPIX?|MPIR|ompi|opal)_\w+)": (
        "The MPI library that was loaded lacks {0}, so mpi4py or Horovod was built for another "
        "MPI. Choose one with `hvdnb setup --mpiexec PATH`, and take the others off "
        "LD_LIBRARY_PATH."
    ),
    r"undefined symbol: (p?nccl\w+)": (
        "The NCCL that was loaded lacks {0}, so it is older than the one used for the build. "
        "Take it off LD_LIBRARY_PATH, or run `hvdnb setup --gpu` to build against it."
    ),
    r"horovod\S*: undefined symbol|installed with \w+ version|HorovodVersionMismatch": (
        f"Horovod was compiled for another TensorFlow or C++ ABI. {_REBUILD}."
    ),
    r"([^\s/]+): undefined symbol": (
        "{0} was compiled for another version of a library that it uses. Reinstall its package "
        "in this environment, and check LD_LIBRARY_PATH and PYTHONPATH for older copies."
    ),
    r"undefined symbol": (
        "A compiled module was built for another version of a library that it uses. Reinstall the "
        "module's package, and check LD_LIBRARY_PATH and PYTHONPATH for older copies."
    ),
    r"ImportError: libmpi\.so\.12: cannot open": (
        "The MPI library is missing on this host, or mpi4py's wheel does not know its name "
        "(MVAPICH 3 and newer). Load the site's MPI (--module NAME), and for MVAPICH run "
        "`pip install --force-reinstall --no-binary mpi4py mpi4py` with its mpicc on PATH."
    ),
    r"lib(?:mpi|open-pal|open-rte)\w*\.so[\d.]*: cannot open|cannot load MPI library": (
        "The MPI library is missing on this host. Install the openmpi package or load the site's "
        "MPI (--module NAME), then run `hvdnb setup --mpiexec PATH`."
    ),
    r"libnccl\.so[\d.]*: cannot open": (
        "NCCL is missing on this host. Install the extra hvdnb[gpu] or load the site's NCCL "
        "(--module NAME). `hvdnb setup --cpu` builds a Horovod that needs none."
    ),
    r"(lib(?:cuda|cudart|cudnn|cublas)\.so[\d.]*): cannot open": (
        "CUDA's {0} is missing on this host. libcuda comes with NVIDIA's driver, and the others "
        "with the extra hvdnb[gpu]. Without GPUs, run `hvdnb setup --cpu` and start with "
        "--gpus none."
    ),
    r"libtensorflow\w*\.so[\d.]*: cannot open|Extension horovod\.tensorflow has not been built": (
        f"Horovod has no extension for this TensorFlow and Python. {_REBUILD}."
    ),
    r"([^\s/]+\.so[\d.]*): cannot open shared object": (
        "{0} is missing on this host. Load the module that provides it (--module NAME), or name "
        "its folder with --env LD_LIBRARY_PATH=FOLDER."
    ),
}


def explain(text: str) -> str | None:
    """The cause and remedy of an import error or crash, if `text` shows a known one."""
    # Some patterns take quadratic time within a word, and logs can hold very long ones.
    text = re.sub(r"\S{400,}", lambda word: word[0][-400:], text)
    for pattern, remedy in _HINTS.items():
        if match := re.search(pattern, text):
            return remedy.format(*match.groups())
    return None
