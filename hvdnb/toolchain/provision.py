"""The slow path: proves the Horovod that is there, or builds and installs one."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.system.versions import with_untested_remark
from hvdnb.toolchain.choices import Choices, remember, remembered_choices
from hvdnb.toolchain.environment import (
    hides_install_folder,
    install_folder,
    installed_horovod,
    installed_tensorflow,
    package_folder,
)
from hvdnb.toolchain.horovod.build import obtain_wheel
from hvdnb.toolchain.horovod.install import READ_ONLY_REMEDY, installed_on_trial, require_writable
from hvdnb.toolchain.horovod.proof import prove
from hvdnb.toolchain.horovod.recipe import Recipe
from hvdnb.toolchain.horovod.source import adopt_source
from hvdnb.toolchain.horovod.wheel import REQUIREMENTS
from hvdnb.toolchain.mpi.installation import Mpi
from hvdnb.toolchain.plan import Candidate, choose_recipe, find_candidate, with_remembered
from hvdnb.toolchain.process import Log
from hvdnb.toolchain.store import Report, cache_folder, environment_folder, locked

_PROVING = "Checking Horovod with a two-rank allreduce"


def provision(asked: Choices, report: Report, *, force: bool = False) -> Mpi:
    try:
        log = Log(environment_folder() / "logs")
    except OSError as error:
        raise SetupError(
            f"hvdnb cannot write to its cache {cache_folder()}: {error.strerror}. "
            "Set HVDNB_CACHE to a folder that you can write to."
        ) from None

    def report_and_log(stage: str, fraction: float | None) -> None:
        if fraction is None:
            log.write(f"== {stage}")
        report(stage, fraction)

    try:
        if asked.source:
            adopt_source(Path(asked.source))
        return _provision(asked, log, report_and_log, force=force)
    except SetupError as error:
        message = with_untested_remark(str(error))
    except OSError as error:
        message = f"Horovod could not be set up: {error}. Check permissions and free space there."
    with suppress(OSError):
        log.write(message)
    raise SetupError(f"{message}\nLog: {log.path}")


def _provision(asked: Choices, log: Log, report: Report, *, force: bool) -> Mpi:
    choices, finds_cuda_anew = with_remembered(asked), force or bool(asked.gpu)
    with locked(environment_folder() / "lock", report):
        # Looked up under the lock: whoever held it before may have done the work.
        candidate = None if force else find_candidate(choices, finds_cuda_anew)
        if candidate and candidate.is_proved():
            return candidate.mpi
        _require_modules()
        if candidate:
            report(_PROVING, None)
            complaint = prove(candidate.horovod, candidate.mpi, log, nccl=candidate.nccl)
            if complaint is None:
                return candidate.mpi
            _refuse_to_replace(candidate, complaint)
            report(f"The Horovod in {candidate.horovod.folder} does not work here", None)
        recipe = choose_recipe(choices, finds_cuda_anew)
        try:
            return _install(recipe, choices.source, log, report, force=force)
        except SetupError as error:
            if recipe.cuda is None or choices.gpu:
                raise
            log.write(str(error))
        report(f"The NCCL variant failed (see {log.path}), so Horovod is built without it", None)
        recipe = choose_recipe(replace(choices, gpu=False))
        mpi = _install(recipe, choices.source, log, report, force=force)
        remember(replace(remembered_choices(), gpu=False))  # Or each start would try again.
        return mpi


def _require_modules() -> None:
    wanted = {**REQUIREMENTS, "mpi4py": "mpi4py"}
    if missing := [name for name, module in wanted.items() if package_folder(module) is None]:
        raise SetupError(f"Horovod needs {', '.join(missing)}. Install that into {sys.prefix}.")


def _refuse_to_replace(candidate: Candidate, complaint: str) -> None:
    """Unasked, hvdnb may only put its build in front of a site's, never in its place."""
    horovod = candidate.horovod
    if hides_install_folder(horovod):
        remedy = _unhide(horovod.folder)
    elif not horovod.is_in_install_folder:
        return
    elif not os.access(install_folder(), os.W_OK):
        remedy = f"The environment is read-only. {READ_ONLY_REMEDY}"
    else:
        remedy = "`hvdnb setup --force` replaces it with a new build."
        if horovod.is_provided:
            remedy += " If it was built for another MPI, run `hvdnb setup --mpiexec PATH`."
    raise SetupError(
        f"The Horovod in {horovod.folder} failed a two-rank allreduce under "
        f"{candidate.mpi.mpiexec}:\n{complaint}\n{remedy}"
    )


def _unhide(folder: Path) -> str:
    return f"Take {folder.parent} off PYTHONPATH, so that hvdnb can use a Horovod of its own."


def _install(recipe: Recipe, source: str | None, log: Log, report: Report, *, force: bool) -> Mpi:
    present = installed_horovod()
    if present and hides_install_folder(present):
        raise SetupError(f"{present.folder} would hide a new Horovod. {_unhide(present.folder)}")
    require_writable(install_folder())
    expected = installed_tensorflow().cuda_major() if recipe.cuda else None
    if recipe.cuda and expected and recipe.cuda.major != expected:
        report(
            f"Warning: the toolkit is CUDA {recipe.cuda.version} but TensorFlow uses CUDA "
            f"{expected}; install the extra hvdnb[gpu] for a matching one",
            None,
        )
    wheel = obtain_wheel(recipe, log, report, source=source, force=force)
    report("Installing Horovod", None)
    with installed_on_trial(wheel, install_folder(), report):
        report(_PROVING, None)
        horovod = installed_horovod()
        if horovod is None:
            raise SetupError(f"{install_folder()} is not on Python's path. Add it to PYTHONPATH.")
        if complaint := prove(horovod, recipe.mpi, log, nccl=recipe.cuda is not None):
            raise SetupError(
                f"Horovod, built for {recipe}, failed a two-rank allreduce and was removed "
                f"again:\n{complaint}\nCheck that `{recipe.mpi.mpiexec} -n 2 {sys.executable} "
                "-m mpi4py.bench helloworld` works. Choose another MPI with "
                "`hvdnb setup --mpiexec PATH`, or compile anew with `hvdnb setup --force`."
            )
    return recipe.mpi
