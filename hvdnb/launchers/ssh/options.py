"""The options for ssh hosts."""

from dataclasses import dataclass

from hvdnb.config.hosts import Host, parse_hosts
from hvdnb.config.option_values import parse_arguments, parse_path
from hvdnb.config.options import Options, option
from hvdnb.errors import UsageError


@dataclass(frozen=True)
class SshOptions(Options):
    """Which hosts to use, and how to log in."""

    hosts: tuple[Host, ...] | None = option(
        None,
        parse_hosts,
        "a:2,b:2",
        "ssh hosts, and the workers on each",
        short="-H",
        repeats=True,
        is_common=True,
    )
    # Read into `hosts`, as `profile` is read into the other options.
    hostfile: None = option(None, parse_path, "FILE", "ssh hosts, one a line", is_path=True)
    ssh_args: tuple[str, ...] = option((), parse_arguments, "ARGS", "more arguments for ssh")


def check(spec: SshOptions) -> None:
    if not spec.hosts:
        raise UsageError("ssh needs hosts. Add -H a:2,b:2 or --hostfile FILE.")
