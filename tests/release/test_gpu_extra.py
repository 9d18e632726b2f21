"""The one-command install for a machine with only a driver. No GPU is used."""

import pytest
from installations import ROOT, TEST_TOOLS, Account, conda_python

pytestmark = [pytest.mark.system, pytest.mark.long, pytest.mark.timeout(2400)]

FIRST_START = """
import hvdnb
with hvdnb.Cluster(workers=2) as cluster:
    print("NCCL:", cluster.run("bool(hvd.nccl_built())"))
"""


@pytest.mark.parametrize(("uid", "held_back"), [(61003, []), (61004, ["tensorflow==2.16.2"])])
def test_the_first_start_builds_with_nccl_and_passes_the_workers_tests(
    built, place, uid, held_back
):
    user = Account(place, f"gpu-{uid}", uid)
    (wheel,) = built.glob("*.whl")
    requirement = f"hvdnb[gpu] @ {wheel.as_uri()}"
    programs = user.install(
        conda_python(place, "3.11"), requirement, *held_back, *TEST_TOOLS, "matplotlib"
    )
    assert "NCCL: [True, True]" in user.run(programs / "python", "-c", FIRST_START)
    assert "CUDA 12." in user.run(programs / "hvdnb", "setup")
    user.receive(ROOT / "tests", "tests")
    (user.home / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text())
    print(user.run(programs / "pytest", "-q", "-m", "not long and not system", "tests/worker"))
