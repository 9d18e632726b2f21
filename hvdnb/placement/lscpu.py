"""Reads another machine's cores from the output of `lscpu -p` or `lscpu -e`."""

import re
from pathlib import Path

from hvdnb.config.values import read_text
from hvdnb.errors import UsageError
from hvdnb.placement.topology import Core, cores_of

_REMEDY = "Make the file on one compute node with `lscpu -p > FILE`."


def read_lscpu(path: Path) -> tuple[Core, ...]:
    columns = ["cpu", "core", "socket", "node"]
    cpus: dict[int, tuple[int, int, int, int]] = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        text = line.lstrip("# \t").strip().lower()
        cells = re.split(r"\s*,\s*" if "," in text else r"\s+", text)
        if {"cpu", "core"} <= set(cells):
            columns = cells
        elif any(cells) and not line.lstrip().startswith(("#", "srun:")):
            row = dict(zip(columns, cells, strict=False))
            if row.get("online") in ("n", "no"):
                continue
            # A machine without NUMA leaves the node empty.
            values = [
                row.get("cpu"),
                row.get("socket", "0"),
                row.get("node") or "0",
                row.get("core"),
            ]
            numbers = [int(value) for value in values if value and value.isdecimal()]
            if len(numbers) < 4 or numbers[0] in cpus:
                fault = (
                    "repeats a CPU"
                    if len(numbers) == 4
                    else f"is no row of {','.join(columns[:4])}"
                )
                raise UsageError(f"{path}, line {number}: {line!r} {fault}. {_REMEDY}")
            cpu, socket, numa, core = numbers
            cpus[cpu] = cpu, socket, numa if row.get("node") else socket, core
    if not cpus:
        raise UsageError(f"{path} lists no CPU. {_REMEDY}")
    return cores_of(cpus.values())
