"""A real Horovod as a site would provide it: made to compile, with none of hvdnb's other edits."""

import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from sandbox import QUICK_COMPILER

from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.environment import BUILD_RECORD, installed_tensorflow
from hvdnb.toolchain.horovod.build import obtain_wheel
from hvdnb.toolchain.horovod.patches import CURRENT_TENSORFLOW
from hvdnb.toolchain.horovod.recipe import VERSION, make_recipe
from hvdnb.toolchain.horovod.wheel import DIST_INFO
from hvdnb.toolchain.process import Log
from hvdnb.toolchain.store import appearing_whole, cache_folder, locked, report_nothing


def site_horovod() -> Path:
    """A folder to put on PYTHONPATH. The first call compiles for minutes; the result is cached."""
    mpi = find_mpi()
    recipe = replace(
        make_recipe(installed_tensorflow(), mpi, None),
        edits=CURRENT_TENSORFLOW,
        rpath=(str(Path(mpi.library).parent),),
    )
    folder = cache_folder() / "tests" / f"site-horovod-{recipe.key}"
    with locked(folder.with_suffix(".lock"), report_nothing):
        if not folder.is_dir():
            with patch.dict(os.environ, CXX=QUICK_COMPILER):
                wheel = obtain_wheel(recipe, Log(folder.parent / "logs"), report_nothing)
            with appearing_whole(folder) as draft, zipfile.ZipFile(wheel) as archive:
                archive.extractall(draft)
                _remove_hvdnb_marks(draft)
    return folder


def _remove_hvdnb_marks(folder: Path) -> None:
    (folder / "horovod" / BUILD_RECORD).unlink()
    shutil.rmtree(folder / DIST_INFO)
    metadata = folder / f"horovod-{VERSION}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: horovod\nVersion: {VERSION}\n")
