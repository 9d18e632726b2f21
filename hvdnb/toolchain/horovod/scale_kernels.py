"""The one GPU kernel that Horovod needs, as PTX for each type, which any driver can compile."""

from pathlib import Path
from string import Template

_HEADER = ".version 6.0\n.target sm_50\n.address_size 64\n"
_INTEGERS = {"uint8": "u8", "int8": "s8", "int32": "s32", "int64": "s64"}


def scale_ptx() -> str:
    """As in Horovod's own kernels, integers are scaled as doubles and rounded towards zero."""
    template = Template(Path(__file__).with_name("scale.ptx").read_text(encoding="utf-8"))
    kernels = [
        _fields("float16", "b16", "f32", "cvt.f32.f16", "cvt.rn.f16.f32"),
        _fields("float32", "f32", "f32", "mov.f32", "mov.f32"),
        _fields("float64", "f64", "f64", "mov.f64", "mov.f64"),
    ]
    for name, kind in _INTEGERS.items():
        kernels.append(_fields(name, kind, "f64", f"cvt.rn.f64.{kind}", f"cvt.rzi.{kind}.f64"))
    return "\n".join([_HEADER, *map(template.substitute, kernels)])


def _fields(name: str, stored: str, real: str, widen: str, narrow: str) -> dict[str, object]:
    size = int(stored[1:]) // 8
    return {
        "name": name,
        "stored": stored,
        "size": size,
        "register": "b16" if size == 1 else stored,
        "real": real,
        "widen": widen,
        "narrow": narrow,
        "convert_factor": "cvt.rn.f32.f64" if real == "f32" else "mov.f64",
    }
