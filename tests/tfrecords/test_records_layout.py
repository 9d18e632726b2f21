"""Source layouts and class numbers."""

import pytest
from image_folders import classes_by_name, make_images, planned

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords.manifest import Manifest
from hvdnb.tools.tfrecords.shards import default_shard_count


def converted(folder, classes):
    folder.mkdir(parents=True)
    Manifest(0, classes, {}).write(folder)


def test_a_class_called_train_is_not_a_split(tmp_path):
    plan, _ = planned(make_images(tmp_path / "src", "bus/1.jpg", "train/1.jpg", "test_tube/1.jpg"))
    assert plan.classes == ["bus", "test_tube", "train"]
    assert [split.name for split in plan.splits] == [""]


def test_clutter_is_ignored_or_reported(tmp_path):
    source = make_images(tmp_path / "src", "cat/deep/1.JPG", "dog/2.png", "dog/Thumbs.db", "3.jpg")
    make_images(source, "dog/._2.png", ".ipynb_checkpoints/4.jpg", "__MACOSX/5.jpg")
    (source / "cat/loop").symlink_to(source)
    plan, notes = planned(source)
    assert classes_by_name(plan.splits[0]) == {"1.JPG": "cat", "2.png": "dog"}
    assert plan.classes == ["cat", "dog"]
    assert [each.reason for each in plan.splits[0].unlabelled] == ["not in a class folder"]
    assert "Thumbs.db" in notes


def test_imagenet_layout(tmp_path):
    source = make_images(tmp_path / "src", "train/n1/a.JPEG", "train/n2/b.JPEG", "test/t.JPEG")
    make_images(source, "validation/v1.JPEG", "validation/v2.JPEG")
    with pytest.raises(UsageError, match=r"validation have no labels.*--labels"):
        planned(source)
    labels = source / "synsets.txt"
    labels.write_text("n2\nn2\n")
    plan, notes = planned(source, label_file=labels)
    assert [split.name for split in plan.splits] == ["train", "validation"]
    assert classes_by_name(plan.splits[1]) == {"v1.JPEG": "n2", "v2.JPEG": "n2"}
    assert plan.classes == ["n1", "n2"]
    assert "test is left out" in notes
    labels.write_text("490\n361\n")
    with pytest.raises(UsageError, match="no class in common"):
        planned(source, label_file=labels)


def test_a_split_alone_counts_the_classes_of_its_neighbours(tmp_path):
    source = make_images(tmp_path / "src", "train/ant/1.jpg", "train/bee/1.jpg", "val/bee/1.jpg")
    assert planned(source / "val", tmp_path / "elsewhere")[0].classes == ["ant", "bee"]


def test_a_later_split_follows_the_one_converted_beside_it(tmp_path):
    converted(tmp_path / "out/train", ["bee", "cat"])
    source = make_images(tmp_path / "more", "ant/1.jpg", "cat/1.jpg")
    plan, notes = planned(source, tmp_path / "out/validation")
    assert plan.classes == ["bee", "cat", "ant"]
    assert "follow" in notes


def test_another_data_set_keeps_its_own_numbers_with_a_note(tmp_path):
    converted(tmp_path / "out/cifar", ["bird", "cat"])
    source = make_images(tmp_path / "pets", "cat/1.jpg", "dog/1.jpg")
    plan, notes = planned(source, tmp_path / "out/pets")
    assert plan.classes == ["cat", "dog"]
    assert "--classes" in notes


def test_a_class_file_fixes_the_order(tmp_path):
    source = make_images(tmp_path / "src", "ant/1.jpg", "cat/1.jpg")
    file = tmp_path / "classes.txt"
    file.write_text("cat\r\nbee\r\nant\r\n")
    assert planned(source, class_file=file)[0].classes == ["cat", "bee", "ant"]
    file.write_text("cat\n")
    with pytest.raises(UsageError, match="such as 'ant'"):
        planned(source, class_file=file)


def test_a_source_without_images_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a folder"):
        planned(tmp_path / "src")
    with pytest.raises(UsageError, match="unpack archives"):
        planned(make_images(tmp_path / "src", "n1.tar"))


def test_default_shard_counts():
    assert [default_shard_count(images) for images in (100, 50_000, 1_281_167)] == [16, 32, 1024]
