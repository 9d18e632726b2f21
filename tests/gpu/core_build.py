"""Compiles Horovod's core, with hvdnb's edits and driver.cc, against CUDA or its stand-in."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

from hvdnb.system.files import appearing_whole
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.horovod.nccl_patches import NCCL_EDITS
from hvdnb.toolchain.horovod.source import obtain_source, unpack_source
from hvdnb.toolchain.store import cache_folder, digest, report_nothing

HERE = Path(__file__).parent
_FOLDERS = ("", "optim", "utils", "mpi")
_OPERATIONS = "collective_operations operation_manager mpi_operations mpi_gpu_operations cuda_operations gpu_operations nccl_operations adasum_mpi_operations adasum_gpu_operations adasum/adasum_mpi"
_ON_GPUS = ("ALLREDUCE", "ALLGATHER", "BROADCAST", "ALLTOALL", "REDUCESCATTER")


def build_core(cuda, stands_in):
    """Returns the library. The stand-in's faults and counts can be read through it."""
    own = [path.read_text() for path in (*sorted(HERE.glob("*.cc")), Path(__file__))]
    key = digest([own, [astuple(edit) for edit in NCCL_EDITS], astuple(cuda), stands_in])
    folder = cache_folder() / "tests" / f"core-{key}"
    if not folder.is_dir():
        with appearing_whole(folder) as draft, tempfile.TemporaryDirectory() as work:
            draft.mkdir()
            _build(cuda, stands_in, Path(work), draft)
    return folder / "core.so"


def _build(cuda, stands_in, work, target):
    tree = unpack_source(obtain_source(None, report_nothing), work)
    for edit in NCCL_EDITS:
        edit.apply(tree)
    common, others = tree / "horovod/common", tree / "third_party"
    sources = [path for folder in _FOLDERS for path in (common / folder).glob("*.cc")]
    sources = [path for path in sources if not path.name.startswith(("nvtx", "ddl"))]
    sources += [common / f"ops/{name}.cc" for name in _OPERATIONS.split()] + [HERE / "driver.cc"]
    includes = [tree, others / "eigen", *others.glob("*/include"), *others.glob("boost/*/include")]
    compiler = [find_mpi().compiler_wrapper, "-std=c++17", "-fPIC", "-pthread", "-w"]
    compiler += [f"-I{folder}" for folder in (*includes, *cuda.includes, cuda.nccl_include)]
    compiler += [f"-DHAVE_{name}=1" for name in ("MPI", "GPU", "CUDA", "NCCL")]
    compiler += [f"-DHOROVOD_GPU_{name}='N'" for name in _ON_GPUS] + ["-DOMPI_SKIP_MPICXX"]

    def run(*words):
        subprocess.run([*compiler, *map(str, words)], check=True, cwd=work)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: run("-c", source), sources))
    libraries = [Path(cuda.runtime_library), Path(cuda.nccl_library)]
    folders = [str(library.parent) for library in libraries]
    if stands_in:
        libraries, folders = [target / "libcuda.so.1"], ["$ORIGIN"]
        run("-shared", HERE / "stand_in_cuda.cc", "-Wl,-soname,libcuda.so.1", "-o", *libraries)
    # What the stand-in lacks is never called. Nothing may bind to the workers' own Horovod.
    linking = ["-Wl,-Bsymbolic,-z,lazy", f"-Wl,-rpath,{':'.join(folders)}", "-ldl"]
    run("-shared", *work.glob("*.o"), *libraries, *linking, "-o", target / "core.so")
