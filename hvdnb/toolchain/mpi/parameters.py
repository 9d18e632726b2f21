"""What the user or the site has already told Open MPI, in variables or in parameter files."""

import os
import re
from contextlib import suppress
from pathlib import Path

from hvdnb.toolchain.mpi.installation import Mpi, output_of

_NETWORK_PARAMETER = r"(btl_tcp|oob_tcp|prte)_if_(?:include|exclude)"


def network_parameters(mpi: Mpi) -> list[str]:
    """The names of those that are set, such as btl_tcp_if_exclude."""
    if mpi.flavour != "openmpi":
        return []
    variables = (re.fullmatch(rf"(?:OMPI|PRTE)_MCA_({_NETWORK_PARAMETER})", n) for n in os.environ)
    names = {match[1] for match in variables if match}
    for file in _parameter_files(mpi):
        with suppress(OSError):
            lines = re.finditer(rf"(?m)^\s*({_NETWORK_PARAMETER})\s*=", file.read_text("latin-1"))
            names.update(match[1] for match in lines)
    return sorted(names)


def _parameter_files(mpi: Mpi) -> list[Path]:
    home = Path(os.path.expanduser("~"))
    files = [home / ".openmpi/mca-params.conf", home / ".prte/mca-params.conf"]
    info = Path(mpi.mpiexec).with_name("ompi_info")
    shown = output_of([str(info), "--parsable", "--path", "sysconfdir"])
    if match := re.search(r"(?m)^path:sysconfdir:(.+)$", shown):
        files += Path(match[1]).glob("*mca-params*.conf")
    return files
