"""Label files as people save them."""

import numpy as np
import pytest
from image_folders import classes_by_name, make_images, planned

from hvdnb.errors import UsageError

EXPECTED = {"a 1.jpg": "tabby cat", "b.JPEG": "café", "c.png": "tabby cat"}
CSV = "file,label\nc.png,tabby cat\na 1.jpg,tabby cat\nb.JPEG,café\n"


def label(tmp_path, content, names=tuple(EXPECTED), **options):
    source = make_images(tmp_path / "flat", *names)
    file = tmp_path / "labels.txt"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return planned(source, label_file=file, **options)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.partition("\n")[2],
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " "),
        CSV.replace(",", " , "),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", ",,\r\n").encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.replace("é", "e\u0301"),
        f"sep=,\nMy labels\n\n{CSV}\n,\n",
        "tabby cat\ncafé\ntabby cat",
        '\ufeffLabel\r\n"tabby cat"\r\ncafé \r\ntabby cat\r\n\r\n',
        "tabby cat,a 1\ncafé,b\ntabby cat,C\n",
        ",id,size,Class Name\n0,a 1,5,tabby cat\n1,b,6,café\n2,c,7,tabby cat\n",
        "C:\\x\\a 1.jpg;tabby cat\n./b.JPEG;café\n/old/c.png;tabby cat\n",
    ],
)
def test_every_spelling_gives_the_same_labels(tmp_path, content):
    plan, notes = label(tmp_path, content)
    assert classes_by_name(plan.splits[0]) == EXPECTED
    assert plan.classes == ["café", "tabby cat"]
    assert not notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\ndog\n", "has 2 labels .* there are 3"),
        ("label\ncat\ndog\n", "has 2 labels"),
        ("", "is empty"),
        ("x.jpg,cat\ny.jpg,cat\nz.jpg,dog\n", "No line .* gives a label"),
        ("x,cat\ny,cat\nz,dog\n", "No line .* gives a label"),
        ("b.JPEG,cat\nb.JPEG,dog\n", "line 2: b.JPEG is labelled 'dog' here and 'cat' above"),
        ("b.JPEG,3,train\nc.png,4,train\n", "line 1: it is unclear which"),
        ("file,label\nb.JPEG,cat\nc.png,tench, Tinca\n", "line 3: it is unclear which"),
        ("b.JPEG 3 640\n", "line 1: '3 640' looks like several columns"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        label(tmp_path, content)


def test_numeric_labels_are_not_taken_for_numeric_names(tmp_path):
    names = [f"{number:03}.jpg" for number in range(12)]
    rows = "".join(f"{number % 11}.0,{number}\n" for number in range(12))
    plan, _ = label(tmp_path, f"label,id\n{rows}", names)
    assert list(plan.splits[0].images.values()) == [str(number % 11) for number in range(12)]
    assert plan.classes == [str(number) for number in range(11)]


def test_an_index_column_is_not_taken_for_numeric_names(tmp_path):
    content = ",id,label\n0,2,cat\n1,0,dog\n2,1,owl\n"
    plan, _ = label(tmp_path, content, ["0.jpg", "1.jpg", "2.jpg"])
    assert classes_by_name(plan.splits[0]) == {"0.jpg": "dog", "1.jpg": "owl", "2.jpg": "cat"}


def test_a_list_saved_by_numpy(tmp_path):
    np.savetxt(tmp_path / "saved", [10, 0, 2])
    plan, _ = label(tmp_path, (tmp_path / "saved").read_bytes())
    assert list(plan.splits[0].images.values()) == ["10", "0", "2"]


@pytest.mark.parametrize(
    ("content", "remark"), [("dog\nDog.\ncat", "almost alike"), ("1\n2\nl0", "'l0' is not")]
)
def test_likely_typos_get_a_note(tmp_path, content, remark):
    assert remark in label(tmp_path, content)[1]


def test_gaps_on_either_side_are_reported(tmp_path):
    plan, notes = label(tmp_path, "gone.jpg,owl\nb.JPEG,cat\nc.png,\n")
    assert classes_by_name(plan.splits[0]) == {"b.JPEG": "cat"}
    assert len(plan.splits[0].unlabelled) == 2
    assert plan.classes == ["cat", "owl"]
    assert "line 1 (gone.jpg)" in notes


def test_unpadded_numbers_get_a_note_on_the_order(tmp_path):
    plan, notes = label(tmp_path, "cat\ndog\n", ["2.jpg", "10.jpg"])
    assert classes_by_name(plan.splits[0]) == {"10.jpg": "cat", "2.jpg": "dog"}
    assert "character order" in notes


def test_a_name_in_two_splits_needs_its_folder(tmp_path):
    names = ["train/1.jpg", "test/1.jpg"]
    with pytest.raises(UsageError, match="could be"):
        label(tmp_path, "1.jpg,cat\n", names)
    plan, _ = label(tmp_path, "train/1.jpg,cat\ntest/1.jpg,dog\n", names)
    assert [classes_by_name(split) for split in plan.splits] == [{"1.jpg": "dog"}, {"1.jpg": "cat"}]


def test_lines_about_another_folder_are_not_applied(tmp_path):
    plan, notes = label(tmp_path, "other/b.JPEG,owl\nflat/c.png,cat\n")
    assert classes_by_name(plan.splits[0]) == {"c.png": "cat"}
    assert "other/b.JPEG" in notes


@pytest.mark.parametrize("word", ["café", "niño", "été à côté", "€", "ÄÖÜ", "Ñandú"])
def test_windows_1252_is_read_and_named(tmp_path, word):
    plan, notes = label(tmp_path, CSV.replace("café", word).encode("cp1252"))
    assert word in plan.classes and "read as windows-1252" in notes


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("ねこ", "shift_jis"), ("猫", "gbk"), ("кошка", "cp1251"), ("é", "utf-16-le")],
)
def test_any_other_encoding_can_be_given(tmp_path, word, encoding):
    plan, notes = label(tmp_path, CSV.replace("café", word).encode(encoding), encoding=encoding)
    assert word in plan.classes and not notes


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\r\n,,\r\n"])
def test_an_empty_file_is_called_empty(tmp_path, content, caplog):
    with pytest.raises(UsageError, match="is empty"):
        label(tmp_path, content)
    assert not caplog.text


def test_a_wrong_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"is not utf-8 text.*--encoding"):
        label(tmp_path, CSV.encode("cp1252"), encoding="utf-8")
