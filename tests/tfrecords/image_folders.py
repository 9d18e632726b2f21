"""Small image folders, and what a conversion made of them."""

import io
from pathlib import Path

from PIL import Image

from hvdnb.tools.tfrecords.conversion import plan_conversion


def image_bytes(colour=(200, 40, 90), mode="RGB", kind="JPEG", size=(12, 8)):
    data = io.BytesIO()
    Image.new(mode, size, colour).save(data, kind)
    return data.getvalue()


def make_images(folder, *names, data=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image_bytes() if data is None else data)
    return folder


def planned(source, destination=None, **files):
    """The plan, and its notes as one text."""
    notes = []
    plan = plan_conversion(source, destination or source.parent / "out", notes.append, **files)
    return plan, "\n".join(notes)


def classes_by_name(split):
    return {Path(path).name: name for path, name in split.images.items()}
