"""`horovod.torch`, which stays in the cache: the environment's `horovod` is TensorFlow's."""

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.toolchain.environment import installed_torch
from hvdnb.toolchain.horovod.build import obtain_wheel
from hvdnb.toolchain.horovod.recipe import make_torch_recipe
from hvdnb.toolchain.mpi.installation import Mpi
from hvdnb.toolchain.process import Log
from hvdnb.toolchain.store import (
    Report,
    cache_folder,
    digest,
    environment_folder,
    locked,
    read_record,
    write_record,
)


def ensure_torch_binding(
    mpi: Mpi, report: Report, *, source: str | None = None, force: bool = False
) -> Path:
    """Returns the folder to import it from. Each start of the workers proves it."""
    recipe = make_torch_recipe(installed_torch(), mpi)
    folder = cache_folder() / "torch" / recipe.key
    try:
        with locked(folder.with_suffix(".lock"), report):
            if force or not folder.exists():
                log = Log(environment_folder() / "logs")
                try:
                    wheel = obtain_wheel(recipe, log, report, source=source, force=force)
                except SetupError as error:
                    raise SetupError(f"{error}\nLog: {log.path}") from None
                draft = Path(tempfile.mkdtemp(dir=folder.parent))
                shutil.unpack_archive(wheel, draft, "zip")
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        write_record(_record(), {"folder": str(folder)})
    except OSError as error:
        raise SetupError(
            f"horovod.torch could not be set up: {error}. Check permissions and free space there, "
            "or set HVDNB_CACHE to another folder."
        ) from None
    return folder


def find_torch_binding() -> Path | None:
    """The one that was last set up for this environment and its torch."""
    folder = read_record(_record()).get("folder")
    return Path(folder) if folder and Path(folder).is_dir() else None


def _record() -> Path:
    torch = asdict(installed_torch()) | {"folder": None}
    return environment_folder() / f"torch-{digest(torch)}.json"
