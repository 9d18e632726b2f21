"""What hvdnb patches in IPython, ipykernel and ipyparallel, and the private names that it uses."""

from hvdnb.internals.library import Library

_REMEDY = "Install an earlier release of it."

IPYPARALLEL = Library(
    "ipyparallel",
    _REMEDY,
    private_names={
        # hvdnb's client sends and receives on these itself.
        "ipyparallel.Client": (
            "_control_stream _dispatch_iopub _dispatch_reply _dispatch_single_reply _engines "
            "_io_loop _mux_stream"
        ),
    },
)

IPYKERNEL = Library(
    "ipykernel",
    _REMEDY,
    # On a worker's kernel alone.
    patches={"ipykernel.kernelbase.Kernel": "pre_handler_hook post_handler_hook _publish_status"},
    # To answer the browser while a cell runs.
    private_names={"ipykernel.kernelbase.Kernel": "_parent_ident _publish_status shell_main"},
)

IPYTHON = Library(
    "IPython",
    _REMEDY,
    # On a worker's shell alone: errors and output go out as a job's events, and exit() is refused.
    patches={
        "IPython.InteractiveShell": "showtraceback showsyntaxerror showindentationerror set_parent",
        "ipykernel.zmqshell.ZMQInteractiveShell": "ask_exit",
    },
    # These are read without a default, so they need no `check`.
    private_names={
        "IPython.InteractiveShell": "_get_exc_info",
        "IPython.extensions.autoreload": "_reloader",
    },
)
