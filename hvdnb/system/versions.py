"""The releases of the frameworks that hvdnb has been run with. Others are tried too."""

import re
from importlib import metadata
from typing import NamedTuple


def version_numbers(version: str) -> tuple[int, ...]:
    match = re.search(r"\d+(\.\d+)+", version)
    return tuple(map(int, match[0].split("."))) if match else ()


class TestedRange(NamedTuple):
    """The oldest and the newest release of a library that the tests have passed with."""

    name: str
    oldest: tuple[int, int]
    newest: tuple[int, int]
    # The names that it is installed under, the usual one first.
    distributions: tuple[str, ...]

    @property
    def install_command(self) -> str:
        return '`pip install "{}=={}.{}.*"`'.format(self.distributions[0], *self.newest)

    def remark(self, version: str) -> str:
        """Empty for a release within the range."""
        release = version_numbers(version)[:2]
        if not release or self.oldest <= release <= self.newest:
            return ""
        oldest, newest = ("{}.{}".format(*known) for known in (self.oldest, self.newest))
        return (
            f"hvdnb has not been tested with {self.name} {version}. Releases {oldest} to {newest} "
            f"are known to work: {self.install_command}."
        )


TESTED_TENSORFLOW = TestedRange(
    "TensorFlow",
    (2, 16),
    (2, 22),
    ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly", "tf-nightly-cpu"),
)
TESTED_KERAS = TestedRange("Keras", (3, 10), (3, 16), ("keras", "keras-nightly"))
TESTED_TORCH = TestedRange("PyTorch", (2, 13), (2, 14), ("torch",))


def with_untested_remark(failure: str) -> str:
    """`failure`, and a remark if this environment's TensorFlow or Keras is outside its range."""
    for tested in (TESTED_TENSORFLOW, TESTED_KERAS):
        for name in tested.distributions:
            for installed in metadata.distributions(name=name):
                if (remark := tested.remark(installed.version)) not in failure:
                    failure += f"\n{remark}"
    return failure
