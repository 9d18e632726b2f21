"""Fetching through whatever index pip or uv is configured with."""

import base64
import functools
import hashlib
import http.server
import os
import socket
import threading
from pathlib import Path

import pytest

from hvdnb.errors import SetupError
from hvdnb.toolchain.horovod.download import download
from hvdnb.toolchain.horovod.indexes import configured_indexes
from hvdnb.toolchain.horovod.source import FILE_NAME, obtain_source
from hvdnb.toolchain.store import report_nothing

pytestmark = pytest.mark.timeout(30)

CONTENT = b"a release"


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if (drop := Path(self.directory) / "drop-once").exists() and "/files/" in self.path:
            return drop.unlink()
        if self.path.startswith("/moved/"):
            self.send_response(301)
            self.send_header("Location", self.path.replace("/moved/", "/private/"))
            return self.end_headers()
        token = "Basic " + base64.b64encode(b"me:s3cr@t").decode()
        if self.path.startswith("/private/"):
            if self.headers["Authorization"] != token:
                return self.send_error(401)
            self.path = self.path.removeprefix("/private")
        return super().do_GET()


@pytest.fixture(autouse=True)
def no_other_index(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "HVDNB_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("HVDNB_CACHE", str(tmp_path / "cache"))
    # A setting that went unread must fail here, and not fall back to the real index.
    monkeypatch.setattr(
        "hvdnb.toolchain.horovod.indexes.PUBLIC_INDEX", (tmp_path / "none").as_uri()
    )


@pytest.fixture
def root(tmp_path):
    for folder in ("simple/horovod", "files"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "files" / FILE_NAME).write_bytes(CONTENT)
    (tmp_path / "simple/horovod/index.html").write_text(f'<a href="../../files/{FILE_NAME}">x</a>')
    return tmp_path


@pytest.fixture
def host(root):
    handler = functools.partial(Handler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def fetched(folder):
    download(
        "horovod==0.28.1",
        folder / "fetched",
        sha256=hashlib.sha256(CONTENT).hexdigest(),
        remedy="",
    )
    return (folder / "fetched").read_bytes()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PIP_INDEX_URL", "http://{host}/simple"),
        ("PIP_INDEX_URL", "http://me:s3cr%40t@{host}/private/simple/"),
        ("PIP_INDEX_URL", "http://me:s3cr%40t@{host}/moved/simple/"),
        ("PIP_INDEX_URL", "file://{root}/simple"),
        ("PIP_EXTRA_INDEX_URL", "http://{host}/absent http://{host}/simple"),
        ("PIP_FIND_LINKS", "{root}/files"),
        ("PIP_FIND_LINKS", "http://{host}/files"),
        ("UV_DEFAULT_INDEX", "http://{host}/simple"),
        ("UV_INDEX", "mirror=http://{host}/simple"),
        ("UV_FIND_LINKS", "{root}/absent,{root}/files"),
    ],
)
def test_variables_name_the_index(monkeypatch, root, host, variable, value):
    monkeypatch.setenv(variable, value.format(host=host, root=root))
    assert fetched(root) == CONTENT


def test_pip_conf_and_netrc(monkeypatch, root, host):
    (root / "pip.conf").write_text(f"[global]\nindex_url = http://{host}/private/simple\n")
    (root / "netrc").write_text("machine 127.0.0.1 login me password s3cr@t\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(root / "pip.conf"))
    monkeypatch.setenv("NETRC", str(root / "netrc"))
    assert fetched(root) == CONTENT


def test_a_home_netrc_that_others_can_read(monkeypatch, root, host):
    (root / ".netrc").write_text("machine 127.0.0.1 login me password s3cr@t\n")
    (root / ".netrc").chmod(0o644)
    monkeypatch.setenv("HOME", str(root))
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/private/simple")
    assert fetched(root) == CONTENT


def test_a_broken_connection_is_tried_again(monkeypatch, root, host):
    (root / "drop-once").touch()
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/simple")
    assert fetched(root) == CONTENT and not (root / "drop-once").exists()


def test_a_named_uv_index_with_credentials(monkeypatch, root, host):
    index = f'name = "our-site"\nurl = "http://{host}/private/simple"\ndefault = true\n'
    (root / "uv.toml").write_text(f"[[index]]\n{index}")
    monkeypatch.setenv("UV_CONFIG_FILE", str(root / "uv.toml"))
    monkeypatch.setenv("UV_INDEX_OUR_SITE_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OUR_SITE_PASSWORD", "s3cr@t")
    assert fetched(root) == CONTENT


def test_no_index_leaves_only_find_links(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "/wheels")
    settings = configured_indexes()
    assert (settings.find_links, settings.indexes()) == (["/wheels"], [])


def test_another_file_under_horovods_name_is_refused_and_not_kept(monkeypatch, root, host):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/simple")
    with pytest.raises(SetupError, match=f"has sha256 {hashlib.sha256(CONTENT).hexdigest()}"):
        obtain_source(None, report_nothing)
    assert list((root / "cache/sources").iterdir()) == []


def test_the_variable_names_a_local_source(monkeypatch, root):
    monkeypatch.setenv("HVDNB_HOROVOD_SOURCE", str(root / "files" / FILE_NAME))
    with pytest.raises(SetupError, match="is not Horovod's source release"):
        obtain_source(None, report_nothing)


def test_no_network_names_the_index_but_not_its_password(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@{address}/simple")
        with pytest.raises(SetupError, match=f"(?s){address}.*refused.*--source FILE") as caught:
            obtain_source(None, report_nothing)
    assert "hunter2" not in str(caught.value)


def test_the_newest_wheel_in_range_that_runs_here_is_chosen(monkeypatch, root):
    names = [f"cmake-{version}-py3-none-any.whl" for version in ("3.9", "3.30.1", "3.28", "4.0")]
    for name in [*names, "cmake-3.31.0-py3-none-win32.whl", "cmake-3.31.0.tar.gz"]:
        (root / "files" / name).write_text(name)
    monkeypatch.setenv("PIP_FIND_LINKS", str(root / "files"))
    download("cmake>=3.13,<4", root / "cmake.whl", remedy="")
    assert (root / "cmake.whl").read_text() == "cmake-3.30.1-py3-none-any.whl"
