import pytest

from hvdnb import UsageError
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec


@pytest.fixture
def write(tmp_path, monkeypatch):
    folders = {
        "project": tmp_path,
        "user": tmp_path / "user/hvdnb",
        "site": tmp_path / "site/hvdnb",
    }
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))
    (tmp_path / "lesson").mkdir()
    monkeypatch.chdir(tmp_path / "lesson")

    def write(level, text):
        folders[level].mkdir(parents=True, exist_ok=True)
        (folders[level] / "hvdnb.toml").write_text(text, newline="")

    return write


def spec(**options):
    return ClusterSpec.from_options(options)


def test_the_line_beats_the_project_the_user_and_the_site(write):
    write(
        "site",
        '[profiles.workshop]\npartition = "a"\naccount = "a"\ntime = "2h"\nper-socket = 2\nenv = ["A=1", "B=1"]',
    )
    write("user", '\ufeffformat = 1\r\n[profiles.workshop]\r\npartition = "b"\r\naccount = "b"\r\n')
    write("project", '[profiles.workshop]\npartition = "c"\nidle_timeout = "30m"\nenv = {B = "2"}')
    expected = {"partition": "c", "account": "b", "time": 120, "idle_timeout": 1800}
    assert spec(profile="workshop") == spec(**expected, per_socket=2, env=["A=1", "B=2"])
    assert spec(profile="workshop", workers=3, env="A=3") == spec(
        **expected, workers=3, env=["A=3", "B=2"]
    )


def test_the_line_can_choose_another_launcher(write):
    write("project", '[profiles.w]\nlauncher = "slurm"\npartition = "a"\nthreads = 2')
    assert spec(profile="w", launcher="local") == spec(launcher="local", threads=2)
    assert spec(profile="w", hosts=["a:1", "b:1"]) == spec(hosts="a:1,b:1", threads=2)


def test_paths_count_from_the_profiles_file(write, tmp_path):
    write(
        "project",
        '[profiles.lab]\nhostfile = "hosts"\ncontainer = "a.sif"\npython = "python3"\nmount = ["data:/data"]',
    )
    (tmp_path / "hosts").write_text("a:2")
    found = spec(profile="lab")
    assert (found.hosts, found.container, found.python) == (
        (Host("a", 2),),
        f"{tmp_path}/a.sif",
        "python3",
    )
    assert found.mount == (f"{tmp_path}/data:/data",)
    assert spec(profile="lab", hosts="b").hosts == (Host("b"),)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[profiles.workshop]\nper-soket = 2",
            "hvdnb.toml: .* no option 'per-soket'. Did you mean per-socket",
        ),
        ("[profiles.workshop]\nworkers = 0", "hvdnb.toml: profile 'workshop': --workers: 0 is not"),
        ("[profiles.workshop]\npartition = gpu", "hvdnb.toml is not valid TOML: .*line 2"),
        ("[profiles.workshops]", "no profile 'workshop'. Did you mean workshops"),
        ("[workshop]\nworkers = 2", r"'workshop' is out of place. .*\[profiles.NAME\]"),
        ("format = 2", "has format 2"),
        ("", r"Define \[profiles.workshop\]"),
    ],
)
def test_mistakes_name_the_file_and_the_remedy(write, text, words):
    write("project", text)
    with pytest.raises(UsageError, match=words):
        spec(profile="workshop")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hosts": "a", "partition": "p"}, "--hosts is for ssh hosts, and --partition for Slurm"),
        ({"launcher": "local", "nodes": 2}, "--nodes needs --launcher slurm"),
        ({"launcher": "ssh"}, "ssh needs hosts"),
        ({"launcher": "slrum"}, "Did you mean slurm"),
        ({"mount": "/data"}, "Add --container"),
        ({"partition": "a\n#SBATCH --b"}, "one line of text"),
        ({"time": "soon"}, "not a duration"),
    ],
)
def test_options_that_do_not_go_together(options, words):
    with pytest.raises(UsageError, match=words):
        spec(**options)
