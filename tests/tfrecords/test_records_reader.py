"""Finding record files and sharing them out."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from image_folders import image_bytes, make_images

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords.manifest import MANIFEST, Manifest
from hvdnb.tools.tfrecords.shards import LabelledImage, Shard
from hvdnb.tools.tfrecords.writer import write_shard
from hvdnb.training.data import pipelines
from hvdnb.training.data.tfrecords import parse_image, read_tfrecords, record_files, records_of_rank
from hvdnb.worker import context


def write_numbers(folder, counts, prefix="part"):
    numbers = iter(range(sum(counts)))
    files = [str(folder / f"{prefix}-{index}-of-{len(counts)}") for index in range(len(counts))]
    for file, count in zip(files, counts, strict=True):
        with tf.io.TFRecordWriter(file) as writer:
            for _ in range(count):
                writer.write(str(next(numbers)))
    return files


def numbers_in(dataset):
    return [int(record) for record in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("counts", "size"), [([5, 0, 7, 3, 4], 3), ([6, 5], 4), ([2], 3)])
def test_each_record_goes_to_one_rank(tmp_path, counts, size, shuffle):
    files = write_numbers(tmp_path, counts)
    parts = [records_of_rank(files, rank, size, shuffle=shuffle) for rank in range(size)]
    for _epoch in range(2):
        assert sorted(n for part in parts for n in numbers_in(part)) == list(range(sum(counts)))
    assert all(map(pipelines.shards, parts))


def test_a_rank_opens_only_its_own_files(tmp_path):
    files = write_numbers(tmp_path, [2, 2, 2])
    assert numbers_in(records_of_rank([files[0], "absent", files[2]], 0, 2)) == [0, 1, 4, 5]


def test_a_seed_repeats_the_order_which_differs_by_epoch(tmp_path):
    files = write_numbers(tmp_path, [20, 20])
    first, second = (records_of_rank(files, 0, 1, shuffle=True, seed=0) for _ in range(2))
    epochs = [numbers_in(first), numbers_in(first)]
    assert epochs == [numbers_in(second), numbers_in(second)]
    assert epochs[0] != epochs[1]


def test_images_come_resized_with_their_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "_worker", SimpleNamespace(rank=1, size=2))
    image = str(make_images(tmp_path, "x.jpg", data=image_bytes((200, 40, 90))) / "x.jpg")
    file = tmp_path / "x.tfrecord"
    list(write_shard(Shard(file, [LabelledImage(image, label, "x") for label in range(4)])))
    dataset = read_tfrecords(file, image_size=(4, 6))
    assert dataset.element_spec[0] == tf.TensorSpec((4, 6, 3), tf.float32)
    assert dataset.options().autotune.enabled is False
    images, labels = next(iter(dataset.batch(9)))
    assert labels.numpy().tolist() == [1, 3]
    np.testing.assert_allclose(images, np.full((2, 4, 6, 3), (200, 40, 90)), atol=3)
    record = next(iter(read_tfrecords(file, parse=tf.identity)))
    assert parse_image(record, (5, 5), channels=1)[0].shape == (5, 5, 1)
    with pytest.raises(UsageError, match="image_size=224"):
        read_tfrecords(file, image_size=224)


def test_shards_of_the_imagenet_scripts_get_a_note_or_an_offset(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(context, "_worker", SimpleNamespace(rank=0, size=1, notes=set()))
    image = str(make_images(tmp_path, "x.jpg") / "x.jpg")
    file = tmp_path / "train-00000-of-00001"
    list(write_shard(Shard(file, [LabelledImage(image, label, "x") for label in (1, 1000)])))
    assert [int(y) for _, y in read_tfrecords(file, label_offset=-1)] == [0, 999]
    assert "label_offset" not in capsys.readouterr().err
    assert [int(y) for _, y in read_tfrecords(file)] == [1, 1000]
    assert "label_offset=-1" in capsys.readouterr().err
    for wrong in ({"label_offset": "-1"}, {"label_offset": -1, "parse": tf.identity}):
        with pytest.raises(UsageError, match="label_offset="):
            read_tfrecords(file, **wrong)


def test_folders_patterns_and_lists_name_files(tmp_path):
    folder = tmp_path / "set [1]"
    folder.mkdir()
    files = write_numbers(folder, [1, 1])
    assert record_files(folder) == files
    Manifest(0, ["a"], {"part-0-of-2": 1, "part-1-of-2": 1}).write(folder)
    assert record_files(str(folder)) == files
    assert record_files([str(folder)]) == files
    assert record_files(f"{tmp_path}/*/*") == files
    assert record_files(files[0]) == files[:1]
    assert record_files((folder / "part-1-of-2", files[0])) == files[::-1]


@pytest.mark.parametrize(
    "source",
    [np.zeros(3), [np.zeros(3)], [], [1, 2], {"a": "b"}, None, ["a *", ".", "", "~\0", "x" * 9999]],
)
def test_other_data_is_not_taken_for_files(source):
    assert record_files(source) is None


def test_mistakes_are_named(tmp_path):
    def refuses(source, message):
        with pytest.raises(UsageError, match=message):
            record_files(source)

    folder = tmp_path / "train"
    folder.mkdir()
    refuses(folder, "train holds no TFRecord files")
    refuses(f"{folder}/*.tfrecord", r"matches .*\*.tfrecord")
    refuses(["gone.tfrecord"], "such as gone.tfrecord")
    files = write_numbers(folder, [1])
    refuses([*files, "typo"], "such as typo")
    write_numbers(folder, [1], prefix="validation")
    refuses(folder, "several sets")
    refuses(make_images(tmp_path, "x.jpg") / "x.jpg", "not an uncompressed TFRecord")
    Manifest(0, ["a"], {"part-0-of-1": 1, "lost": 1}).write(folder)
    refuses(folder, "lacks 1 of its 2 shards")
    refuses(tmp_path, "holds splits")
    (folder / MANIFEST).write_text('{"version": 2}')
    refuses(folder, "format version 2")
    (folder / MANIFEST).write_text("{")
    refuses(folder, "damaged")
