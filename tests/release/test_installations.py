"""Each form of the package, on each end of the supported versions. Git's is that of HEAD."""

import re
import shutil
import subprocess

import pytest
from installations import OLDEST, ROOT, TEST_TOOLS, Account, conda_python

pytestmark = [pytest.mark.system, pytest.mark.long, pytest.mark.timeout(2400)]

CORE_TESTS = [f"tests/{name}" for name in ("training", "worker", "client", "jupyter")]
# Form: user id, Python, what is held back, and tests. The ordinary run covers 3.11 with the newest.
CASES = {
    "wheel": (61001, "3.11", [*OLDEST, "tf-keras==2.16.*"], CORE_TESTS),
    "sdist": (
        0,
        "3.13",
        ["tensorflow==2.20.*", "tf-keras==2.20.*"],
        ["tests/training/test_horovod_keras.py"],
    ),
    "git": (61002, "3.13", [], CORE_TESTS),
}


@pytest.mark.parametrize("form", CASES)
def test_it_installs_runs_the_quickstart_and_passes_the_core_tests(form, place, request):
    uid, python, held_back, tests = CASES[form]
    user = Account(place, form, uid)
    if form == "git":
        subprocess.run(
            ["git", "clone", "-q", "--bare", "--no-local", ROOT, place / "git.git"], check=True
        )
        address = f"git+file://{user.receive(place / 'git.git', 'hvdnb.git')}"
    else:
        (file,) = request.getfixturevalue("built").glob("*.whl" if form == "wheel" else "*.tar.gz")
        address = file.as_uri()
    requirement = f"hvdnb[examples,legacy-keras] @ {address}"
    programs = user.install(conda_python(place, python), requirement, *held_back, *TEST_TOOLS)
    print(user.run(programs / "pip", "freeze").replace("\n", " "))

    user.run(programs / "hvdnb", "examples", "lessons")
    user.run(programs / "jupyter", "execute", "--inplace", "lessons/01_quickstart.ipynb")
    executed = (user.home / "lessons/01_quickstart.ipynb").read_text()
    assert float(re.search(r"Test accuracy: ([\d.]+)", executed)[1]) >= 0.95
    assert "hvdnb-sidebar" in user.run(programs / "jupyter", "labextension", "list")

    user.receive(ROOT / "tests", "tests")
    shutil.copy(ROOT / "pyproject.toml", user.home)
    chosen = ["-n", "2", "-m", "not system and not long", *tests]
    print(user.run(programs / "pytest", "-q", "--tb=short", *chosen)[-200:])
    shutil.rmtree(user.home)
