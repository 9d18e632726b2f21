"""Any image file as an RGB JPEG that TensorFlow decodes."""

import io
import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image, UnidentifiedImageError


class UnreadableImage(Exception):
    """The message is the reason."""


class Jpeg(NamedTuple):
    """An image as it goes into a record."""

    data: bytes
    width: int
    height: int
    is_reencoded: bool


def load_jpeg(path: Path) -> Jpeg:
    data = _read(path)
    try:
        with Image.open(io.BytesIO(data)) as image:
            # MPO is the JPEG of many cameras, with a preview appended.
            if image.format in ("JPEG", "MPO") and image.mode == "RGB" and _decodes(data):
                return Jpeg(data, *image.size, is_reencoded=False)
            encoded = io.BytesIO()
            rgb = _as_rgb(image)
            # A grey or CMYK colour profile, say, would no longer fit.
            rgb.info = {}
            rgb.save(encoded, "JPEG", quality=100, subsampling=0)
            return Jpeg(encoded.getvalue(), *image.size, is_reencoded=True)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image" if data else "empty file") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise UnreadableImage(str(error) or type(error).__name__) from None


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableImage("not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from None


def _decodes(data: bytes) -> bool:
    """Asks the decoder that training will use, as Pillow forgives more."""
    try:
        tf.io.decode_jpeg(data, channels=3)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, where it has to be scaled.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise UnreadableImage("floating-point pixels have no known range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
