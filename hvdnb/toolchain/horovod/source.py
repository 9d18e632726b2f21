"""Horovod's source release, checked against its pinned hash before anything reads it."""

import os
import shutil
import tarfile
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.download import download, sha256_of
from hvdnb.toolchain.horovod.recipe import SOURCE_SHA256, VERSION
from hvdnb.toolchain.store import Report, cache_folder

FILE_NAME = f"horovod-{VERSION}.tar.gz"


def _cached_source() -> Path:
    return cache_folder() / "sources" / FILE_NAME


def adopt_source(file: Path) -> Path:
    """Checks a local source release and keeps a copy, for rebuilds after the file has gone."""
    if not file.is_file():
        raise SetupError(
            f"Horovod's source {file} is not a file. "
            f"Name a copy of {FILE_NAME} with `hvdnb setup --source FILE`."
        )
    with appearing_whole(_cached_source()) as draft:
        shutil.copyfile(file, draft)
        if (actual := sha256_of(draft)) != SOURCE_SHA256:
            raise SetupError(
                f"{file} is not Horovod's source release: its sha256 is {actual}, "
                f"not {SOURCE_SHA256}. Download {FILE_NAME} again."
            )
    return _cached_source()


def obtain_source(remembered: str | None, report: Report) -> Path:
    cached = _cached_source()
    if cached.is_file() and sha256_of(cached) == SOURCE_SHA256:
        return cached
    if local := os.environ.get("HVDNB_HOROVOD_SOURCE") or remembered:
        return adopt_source(Path(local).expanduser())
    report("Downloading Horovod's source", None)
    download(
        f"horovod=={VERSION}",
        cached,
        sha256=SOURCE_SHA256,
        remedy="Check the network and pip's or uv's index settings. On an offline cluster, "
        f"bring {FILE_NAME} and run `hvdnb setup --source FILE`.",
    )
    return cached


def unpack_source(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as tar:
        # Early Python 3.11 has no filters. There the pinned hash alone vouches for the archive.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return folder / f"horovod-{VERSION}"
