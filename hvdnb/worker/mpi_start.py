"""Starts MPI in a worker, and recognises a crash that happened there."""

from types import ModuleType


def start_mpi() -> ModuleType:
    from mpi4py import MPI

    return MPI


def explain_crash(report: str) -> str:
    """A crash report in words, if it is from starting MPI. Its stack shows only an import."""
    if not report.startswith("Fatal Python error") or f" in {start_mpi.__name__}\n" not in report:
        return report
    return (
        "MPI could not start: its library crashed while loading or in MPI_Init.\n"
        "Check MPI's network settings, such as FI_PROVIDER, and --interface."
    )
