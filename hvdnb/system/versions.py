"""The TensorFlow releases that hvdnb has been run with. A newer one is tried all the same."""

import re
from importlib import metadata

OLDEST_TENSORFLOW, NEWEST_TENSORFLOW = (2, 16), (2, 22)
_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly", "tf-nightly-cpu")


def version_numbers(version: str) -> tuple[int, ...]:
    match = re.search(r"\d+(\.\d+)+", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def untested_remark(version: str) -> str:
    """Empty for a release within the range."""
    release = version_numbers(version)[:2]
    if not release or OLDEST_TENSORFLOW <= release <= NEWEST_TENSORFLOW:
        return ""
    oldest, newest = ("{}.{}".format(*known) for known in (OLDEST_TENSORFLOW, NEWEST_TENSORFLOW))
    return (
        f"hvdnb has not been tested with TensorFlow {version}. Releases {oldest} to {newest} are "
        f'known to work: `pip install "tensorflow=={newest}.*"`.'
    )


def with_untested_remark(failure: str) -> str:
    """`failure`, and a remark if this environment's TensorFlow is outside the range."""
    installed = (found for name in _DISTRIBUTIONS for found in metadata.distributions(name=name))
    remark = next(filter(None, (untested_remark(found.version) for found in installed)), "")
    return f"{failure}\n{remark}" if remark and remark not in failure else failure
