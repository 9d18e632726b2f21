"""What the ranks say of their variables, so that new workers can be given them."""

import os

from msgspec import Struct, field

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.config.values import parse_size
from hvdnb.errors import UsageError

LIMIT_VARIABLE = "HVDNB_RESCUE_LIMIT"
_DEFAULT_LIMIT = "16GiB"


def rescue_limit(environment: dict[str, str]) -> int:
    """Bytes, for all ranks together; 0 if nothing is rescued. `environment` is that of --env."""
    try:
        limit = parse_size((os.environ | environment).get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except UsageError as error:
        raise UsageError(f"{LIMIT_VARIABLE}: {error}") from None
    return 0 if is_batch_job() else limit


class Digest(Struct, frozen=True):
    """Equal for equal values."""

    # Of all but what the value's models, optimizers and framework variables hold.
    outline: str
    # One for each of those.
    states: tuple[str, ...] = ()


class Counted(Struct, frozen=True):
    """One rank's variable at a census."""

    # None if it cannot be told.
    digest: Digest | None
    # The pickle of a value so small that all ranks keep it for this one.
    small: bytes | None = None


class Part(Struct, frozen=True):
    """A pickle or an array's memory, named by its content."""

    name: str
    size: int


class Variable(Struct):
    """One rank's variable at a rescue."""

    kind: str
    digest: Digest | None
    # The index of the group that holds it. Without one, `problem` says why.
    group: int | None = None
    problem: str = ""
    # For each of the digest's states: whether the ranks were training it together.
    in_training: tuple[bool, ...] = ()
    # The most steps that one of its optimizers has taken.
    steps: int = 0
    # Whether it is the same on every rank by its nature, as a module or a model in training is.
    is_replica: bool = False
    is_scattered: bool = False


class Saved(Struct):
    """What one rank has packed."""

    variables: dict[str, Variable]
    # Variables that share an object are packed together, and still share it afterwards.
    groups: list[list[Part]]
    # The index of the group with the rank's import path and its framework's settings.
    settings: int | None
    # By rank, what each held at the last census.
    census: list[dict[str, Counted]]
    # Names that an earlier recovery has lost, with the reasons.
    lost: dict[str, str]
    remarks: list[str]
    # The variables that the unfinished job uses. A rank that died in it may have changed them.
    in_use: list[str] = field(default_factory=list)


class Packing(Struct):
    """How far a rank has come."""

    # Rises while it makes progress.
    steps: int
    saved: Saved | None = None
    failure: str = ""
