"""Provides a Horovod and an MPI that work together. Imports neither, nor TensorFlow."""

import os
from contextlib import suppress

from hvdnb.errors import SetupError
from hvdnb.toolchain.choices import Choices, remember, remembered_choices
from hvdnb.toolchain.environment import installed_horovod
from hvdnb.toolchain.mpi.guard import build_guard_library
from hvdnb.toolchain.mpi.installation import Mpi, describe_mpi
from hvdnb.toolchain.plan import choose_mpi, find_candidate, with_remembered
from hvdnb.toolchain.store import Report, report_nothing

__all__ = ["Mpi", "ensure_horovod", "find_mpi", "set_up"]


def find_mpi(mpiexec: str | None = None) -> Mpi:
    """The MPI that a start would use. Builds nothing and writes nothing."""
    return choose_mpi(with_remembered(Choices(mpiexec=mpiexec)), installed_horovod())


def ensure_horovod(*, mpiexec: str | None = None, report: Report = report_nothing) -> Mpi:
    """Returns the MPI under which the environment's Horovod is known to work.

    `report(stage, fraction)` is called only when something has to be built or proved.
    """
    return _ensure(Choices(mpiexec=mpiexec), report, force=False)


def set_up(
    *,
    mpiexec: str | None = None,
    gpu: bool | None = None,
    source: str | None = None,
    force: bool = False,
    report: Report = report_nothing,
) -> Mpi:
    """`ensure_horovod` with choices, which later starts keep once they have proved to work."""
    asked = Choices(
        mpiexec=describe_mpi(mpiexec).mpiexec if mpiexec else None,
        gpu=gpu,
        source=os.path.abspath(os.path.expanduser(source)) if source else None,
    )
    mpi = _ensure(asked, report, force=force)
    remember(asked.over(remembered_choices()))
    return mpi


def _ensure(asked: Choices, report: Report, *, force: bool) -> Mpi:
    build_guard_library()
    if not (force or asked.source):
        # The slow path meets the same error, and reports it with a log.
        with suppress(SetupError, OSError):
            candidate = find_candidate(with_remembered(asked), bool(asked.gpu))
            if candidate and candidate.is_proved():
                return candidate.mpi
    # Imported late: downloading and building need modules that take longer than all the above.
    from hvdnb.toolchain.provision import provision

    return provision(asked, report, force=force)
