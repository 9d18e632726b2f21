"""What hvdnb patches in Python, and the private names of Python and NumPy that it uses.

None of these is read with a default.
"""

from hvdnb.internals.library import Library

PYTHON = Library(
    "Python",
    "Use an earlier release.",
    patches={
        # On a worker, so that a cell's handlers cannot end it.
        "signal": "signal getsignal",
        # On a worker, these ask the notebook.
        "builtins": "input",
        "getpass": "getpass",
        "pdb": "set_trace",
        "sys": "breakpointhook",
    },
    private_names={
        # A script that runs in a worker has exit handlers of its own.
        "atexit": "_clear _run_exitfuncs",
        "sys": "_current_frames _getframe",
        "abc.ABC": "_abc_impl",
    },
)

# To give a memory map's pages back once they have been read.
NUMPY = Library("NumPy", "Install an earlier release.", private_names={"numpy.memmap": "_mmap"})
