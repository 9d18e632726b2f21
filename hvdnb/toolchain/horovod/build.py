"""Turns a recipe into a cached wheel."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.toolchain.environment import BUILD_RECORD
from hvdnb.toolchain.horovod import tools
from hvdnb.toolchain.horovod.recipe import Recipe
from hvdnb.toolchain.horovod.source import obtain_source, unpack_source
from hvdnb.toolchain.horovod.wheel import WHEEL_NAME, is_intact, pack_wheel
from hvdnb.toolchain.mpi.installation import Mpi
from hvdnb.toolchain.process import CommandResult, Log
from hvdnb.toolchain.store import (
    Report,
    appearing_whole,
    cache_folder,
    digest,
    locked,
    write_record,
)

# Left in the user's shell for other builds, these would change this one behind the key's back.
_FOREIGN_VARIABLES = re.compile(r"HOROVOD_.*|CCL_ROOT|MAKEFLAGS|MFLAGS|MAKELEVEL|CMAKE_GENERATOR.*")


def obtain_wheel(
    recipe: Recipe, log: Log, report: Report, *, source: str | None = None, force: bool = False
) -> Path:
    folder = cache_folder() / "wheels" / recipe.key
    with locked(folder / "lock", report):
        # A newer compiler's wheel needs its newer C++ library, so each compiler has its own.
        # A machine without any can only try what another has left in a shared cache.
        compiler = tools.find_compiler()
        variety = digest(tools.version_banner(shlex.split(compiler))) if compiler else "*"
        cached = next(filter(is_intact, folder.glob(f"{variety}/{WHEEL_NAME}")), None)
        if cached and not force:
            log.write(f"Using the cached {cached}")
            return cached
        wheel = folder / variety / WHEEL_NAME
        with _work_folder(folder / "work") as work:
            _build(recipe, source, work, wheel, log, report)
        return wheel


@contextmanager
def _work_folder(preferred: Path) -> Iterator[Path]:
    # Under the lock, whatever is here is what a killed build left behind.
    shutil.rmtree(preferred, ignore_errors=True)
    preferred.mkdir(exist_ok=True)
    # Horovod's CMake files split paths at spaces and use them as regular expressions.
    parent = preferred if re.fullmatch(r"[\w/.-]+", str(preferred)) else None
    with tempfile.TemporaryDirectory(prefix="hvdnb-", dir=parent, ignore_cleanup_errors=True) as at:
        yield Path(at)


def _build(
    recipe: Recipe, source: str | None, work: Path, wheel: Path, log: Log, report: Report
) -> None:
    compiler = tools.require_compiler()
    if recipe.mpi.compiler_wrapper is None:
        raise SetupError(
            f"There is no mpicxx beside {recipe.mpi.mpiexec}. Install that MPI's development "
            "files, or choose another MPI with `hvdnb setup --mpiexec PATH`."
        )
    archive = obtain_source(source, report)
    cmake = tools.obtain_cmake(report)

    report(f"Configuring Horovod for {recipe}", None)
    tree, objects, compiled = unpack_source(archive, work), work / "objects", work / "compiled"
    for edit in recipe.edits:
        edit.apply(tree)
    environment = _environment(recipe, compiler, work)
    configure = [cmake, "-S", str(tree), "-B", str(objects), "-G", "Unix Makefiles"]
    configure += [f"-D{name}={value}" for name, value in _options(recipe, compiled).items()]
    _check(log.run(configure, environment), "configured", recipe)

    def follow(line: str) -> None:
        if percent := re.match(r"\[ *(\d+)%\]", line):
            report("Compiling Horovod", int(percent[1]) / 100)

    report("Compiling Horovod", 0.0)
    jobs = str(tools.jobs_for_this_machine())
    make = [cmake, "--build", str(objects), "--target", recipe.framework.target, "--parallel", jobs]
    _check(log.run(make, environment, on_line=follow), "compiled", recipe)

    record = {"key": recipe.key, "for": str(recipe), "cuda": recipe.cuda and asdict(recipe.cuda)}
    write_record(compiled / "horovod" / BUILD_RECORD, record)
    with appearing_whole(wheel) as draft:
        pack_wheel(tree, compiled, draft)


def _environment(recipe: Recipe, compiler: str, work: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not _FOREIGN_VARIABLES.fullmatch(k)}
    wanted = {recipe.framework.target.upper(), "MPI"}
    unwanted = {"TENSORFLOW", "PYTORCH", "GLOO", "MXNET", "NVTX"} - wanted
    environment = inherited | {
        **recipe.mpi.environment,
        "CXX": compiler,
        "TMPDIR": str(work),
        "HOROVOD_BUILD_ARCH_FLAGS": recipe.cpu_flags or " ",  # empty would mean: detect them
        **{f"HOROVOD_WITH_{name}": "1" for name in wanted},
        **{f"HOROVOD_WITHOUT_{name}": "1" for name in unwanted},
    }
    if "TENSORFLOW" in wanted and " " in str(recipe.framework.folder):
        # Horovod splits TensorFlow's flags at spaces, so show it TensorFlow under another path.
        (work / "alias").mkdir()
        (work / "alias/tensorflow").symlink_to(recipe.framework.folder)
        paths = [str(work / "alias"), inherited.get("PYTHONPATH")]
        environment["PYTHONPATH"] = ":".join(filter(None, paths))
    if recipe.cuda:
        environment |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
    return environment


def _options(recipe: Recipe, compiled: Path) -> dict[str, str]:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE": str(compiled),
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": ";".join(recipe.rpath),
        "PYTHON_EXECUTABLE": sys.executable,
        "MPI_CXX_SKIP_MPICXX": "ON",
        # Horovod enables any nvcc that it finds, and fails if that one rejects the compiler.
        "CMAKE_CUDA_COMPILER": "NOTFOUND",
        "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit": "ON",
        **_mpi_options(recipe.mpi),
    }
    if recipe.cuda is None:
        return options
    return options | {
        "CUDA_HEADER_FOLDERS": ";".join(recipe.cuda.includes),
        "CUDA_RUNTIME": recipe.cuda.runtime_library,
        "NCCL_INCLUDE_DIR": recipe.cuda.nccl_include,
        "NCCL_LIBRARY": recipe.cuda.nccl_library,
    }


def _mpi_options(mpi: Mpi) -> dict[str, str]:
    if " " not in mpi.library:
        return {"MPI_CXX_COMPILER": str(mpi.compiler_wrapper)}
    # mpicxx prints its flags unquoted, so CMake cannot read a path with a space from them.
    return {
        "MPI_CXX_HEADER_DIR": str(Path(mpi.library).parent.parent / "include"),
        "MPI_CXX_LIB_NAMES": "mpi",
        "MPI_mpi_LIBRARY": mpi.library,
    }


def _check(outcome: CommandResult, step: str, recipe: Recipe) -> None:
    if outcome.succeeded:
        return
    output = "\n".join(outcome.last_lines)
    if "No space left" in output or "quota exceeded" in output:
        remedy = f"Free some space in {cache_folder()}, or set HVDNB_CACHE to another folder."
    elif "Killed signal" in output or "out of memory" in output:
        remedy = "The compiler ran out of memory. Set CMAKE_BUILD_PARALLEL_LEVEL=1 and try again."
    elif recipe.cuda:
        remedy = (
            f"Check that the CUDA in {recipe.cuda.home} is complete (CUDA_HOME chooses another), "
            "or build without NCCL: `hvdnb setup --cpu`."
        )
    elif recipe.framework.target == "pytorch":
        remedy = "Check that the compiler supports C++20 (CXX chooses another), or use DDP."
    else:
        remedy = (
            "Check that `import tensorflow` works and that the compiler supports C++17 "
            "(CXX chooses another), then run `hvdnb setup`."
        )
    raise SetupError(f"Horovod could not be {step} for {recipe}:\n{outcome.complaint()}\n{remedy}")
