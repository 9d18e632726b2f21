"""The command, from image files to shards that TensorFlow reads."""

import io
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf
from image_folders import image_bytes, make_images
from PIL import Image

from hvdnb.cli.main import main
from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords import pool
from hvdnb.tools.tfrecords.destination import staged
from hvdnb.tools.tfrecords.images import UnreadableImage, load_jpeg
from hvdnb.tools.tfrecords.manifest import Manifest
from hvdnb.tools.tfrecords.writer import write_shard
from hvdnb.training.data.tfrecords import record_files

COMMAND = [sys.executable, "-m", "hvdnb", "tfrecords"]


@pytest.fixture
def convert_here(monkeypatch):
    """The command with its writer in this process, which has TensorFlow loaded already."""

    def write_shards(shards, jobs, record):
        for shard in shards:
            for outcome in write_shard(shard):
                record(outcome)

    monkeypatch.setattr(pool, "write_shards", write_shards)
    return lambda *words: main(["tfrecords", *map(str, words)])


@pytest.fixture
def source(tmp_path):
    names = [f"train/n{kind}/{kind}_{index}.JPEG" for kind in range(3) for index in range(20)]
    return make_images(tmp_path / "src", *names, "validation/n2/v.JPEG")


def examples(file):
    for record in tf.data.TFRecordDataset(file).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        yield {key: [*v.bytes_list.value, *v.int64_list.value][0] for key, v in features.items()}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.slow
def test_processes_write_what_one_writes_and_list_the_unreadable(source, tmp_path, convert_here):
    make_images(source, "train/n0/bad.JPEG", data=b"<html>")
    words = [source, tmp_path / "two", "--shards", "4", "--jobs", "2"]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, check=True)
    assert "60 images in 4 shards" in done.stdout
    assert "1 skipped" in done.stdout
    assert "bad.JPEG: not an image" in done.stdout
    assert "bad.JPEG" in (tmp_path / "two/train/skipped.txt").read_text()
    assert "62 of 62" in done.stderr
    assert convert_here(source, tmp_path / "one", "--shards", 4) == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert convert_here(source, tmp_path / "other", "--shards", 4, "--seed", 1) == 0
    orders = [list(examples(record_files(tmp_path / name / "train"))) for name in ("one", "other")]
    assert orders[0] != orders[1]


def test_shards_mix_the_classes_and_hold_each_image_once(source, tmp_path, convert_here):
    assert convert_here(source, tmp_path / "out", "--shards", 4) == 0
    shards = [list(examples(file)) for file in record_files(tmp_path / "out/train")]
    assert [{each["image/class/label"] for each in shard} for shard in shards] == [{0, 1, 2}] * 4
    pairs = [(each["image/filename"], each["image/class/label"]) for s in shards for each in s]
    assert sorted(pairs) == sorted(
        (f"{kind}_{index}.JPEG".encode(), kind) for kind in range(3) for index in range(20)
    )
    assert list(Manifest.read(tmp_path / "out/train").shards.values()) == [15] * 4
    assert (tmp_path / "out/validation/classes.txt").read_text() == "n0\nn1\nn2\n"
    assert list(examples(record_files(tmp_path / "out/validation"))) == [
        {
            "image/encoded": image_bytes(),
            "image/format": b"JPEG",
            "image/colorspace": b"RGB",
            "image/channels": 3,
            "image/height": 8,
            "image/width": 12,
            "image/filename": b"v.JPEG",
            "image/class/label": 2,
            "image/class/synset": b"n2",
            "image/class/text": b"n2",
        }
    ]


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (image_bytes(77, "L"), (77, 77, 77)),
        (image_bytes((0, 255, 255, 0), "CMYK"), (255, 0, 0)),
        (image_bytes((10, 200, 30), kind="PNG"), (10, 200, 30)),
        (image_bytes((0, 0, 0, 0), "RGBA", "PNG"), (255, 255, 255)),
        (image_bytes(32896, "I;16", "PNG"), (128, 128, 128)),
        (image_bytes((10, 200, 30), "P", "GIF"), (10, 200, 30)),
    ],
    ids=["grey", "cmyk", "png", "transparent", "16-bit", "gif"],
)
def test_other_images_become_rgb_jpeg(tmp_path, data, colour):
    jpeg = load_jpeg(make_images(tmp_path, "x.JPEG", data=data) / "x.JPEG")
    assert Image.open(io.BytesIO(jpeg.data)).format == "JPEG"
    np.testing.assert_allclose(tf.io.decode_jpeg(jpeg.data), np.full((8, 12, 3), colour), atol=2)


def test_damaged_files_are_unreadable(tmp_path):
    whole = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(whole, "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:1500])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "link.jpg").symlink_to("gone.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    reasons = {"cut": "truncated", "empty": "empty", "link": "No such file", "pipe": "regular"}
    for name, reason in reasons.items():
        with pytest.raises(UnreadableImage, match=reason):
            load_jpeg(tmp_path / f"{name}.jpg")


def test_a_used_destination_is_left_alone(source, tmp_path, convert_here, capsys):
    assert convert_here(source, tmp_path / "out") == 0
    before = contents(tmp_path / "out")
    assert convert_here(source, tmp_path / "out", "--shards", 2) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_two_conversions_cannot_share_a_destination(source, tmp_path, convert_here, capsys):
    with staged(tmp_path / "out") as stage:
        assert convert_here(source, tmp_path / "out") == 2
        with pytest.raises(UsageError), staged(tmp_path / "out"):
            pass
        assert stage.is_dir()
    assert "Another conversion" in capsys.readouterr().err


def test_nothing_is_kept_when_no_image_is_readable(tmp_path, convert_here, capsys):
    source = make_images(tmp_path / "src", "a/1.jpg", "b/2.jpg", data=b"")
    assert convert_here(source, tmp_path / "new/out") == 2
    assert "None of the 2 images" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_bad_count_names_its_option(source, tmp_path, convert_here, capsys):
    assert convert_here(source, tmp_path / "out", "--jobs", 0) == 2
    assert "--jobs: '0' is not a count" in capsys.readouterr().err


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.mark.parametrize("event", ["interrupt while writing", "terminate", "writer killed"])
@pytest.mark.slow
def test_a_stopped_conversion_leaves_nothing(tmp_path, event):
    source = make_images(tmp_path / "src", "a/0.png", data=image_bytes(kind="PNG", size=(900, 900)))
    for index in range(1, 500):
        (source / f"a/{index}.png").symlink_to("0.png")
    words = [*COMMAND, source, tmp_path / "out", "--jobs", "1"]
    # A test run in the background inherits an ignored SIGINT, which a handler undoes.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, before)
    try:
        children = psutil.Process(command.pid).children
        (writer,) = wait_for(lambda: [c for c in children() if "--process-name" in c.cmdline()])
        if event == "interrupt while writing":
            wait_for(lambda: list(tmp_path.glob("out/.incomplete/*.tfrecord")))
            os.killpg(command.pid, signal.SIGINT)
        elif event == "terminate":
            command.terminate()
        else:
            writer.kill()
        errors = command.communicate(timeout=60)[1]
    finally:
        command.kill()
    status, message = (1, "fewer --jobs") if event == "writer killed" else (130, "Interrupted")
    assert command.returncode == status, errors
    assert message in errors
    assert "Traceback" not in errors
    assert not writer.is_running()
    assert not (tmp_path / "out").exists()


def test_the_command_itself_does_not_load_tensorflow():
    code = "import sys, hvdnb.cli.tfrecords; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
