"""Where the lessons find Fashion-MNIST. The mirror is a local server with Debian's files."""

import functools
import gzip
import http.server
import importlib.util
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hvdnb.tools import lessons

pytestmark = pytest.mark.system
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def course(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "course", lessons.installed_folder() / "course.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HVDNB_DATA", raising=False)
    shutil.copytree(DEBIAN, tmp_path / "mirror")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        module.MIRROR = f"http://127.0.0.1:{server.server_port}/"
        module.DEBIAN_FOLDER = tmp_path / "absent"
        yield module
        server.shutdown()


def test_notebooks_that_download_at_once_leave_one_whole_copy(course, tmp_path):
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: course.fetch_fashion_mnist(), range(2)))
    shutil.rmtree(tmp_path / "mirror")
    assert course.fetch_fashion_mnist() == folder and len(list(folder.iterdir())) == 4
    images, labels = course.read_images(folder, "t10k")
    assert images.shape == (10_000, 28, 28, 1) and list(labels[:4]) == [9, 2, 1, 1]


def test_a_local_folder_comes_first_also_unpacked(course, tmp_path, monkeypatch):
    packed = tmp_path / "mirror/t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    monkeypatch.setenv("HVDNB_DATA", str(packed.parent))
    assert course.fetch_fashion_mnist() == packed.parent
    assert len(course.read_images(packed.parent, "t10k", rows=5)[1]) == 5


def test_a_torn_file_is_named_and_not_kept(course, tmp_path):
    torn = tmp_path / "mirror/train-images-idx3-ubyte.gz"
    torn.write_bytes(torn.read_bytes()[:1000])
    with pytest.raises(RuntimeError, match=r"(?s)damaged.*HVDNB_DATA"):
        course.fetch_fashion_mnist()
    assert not list(tmp_path.glob("cache/**/*.gz"))
    with pytest.raises(ValueError, match=r"train-images.* is damaged"):
        course.read_images(torn.parent, "train")
