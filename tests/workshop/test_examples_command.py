from hvdnb.cli.main import main


def test_a_second_copy_keeps_a_students_work_and_restores_what_is_missing(tmp_path, capsys):
    folder = tmp_path / "my lessons/day 1"
    assert main(["examples", str(folder)]) == 0
    assert f"jupyter lab '{folder}'" in capsys.readouterr().out
    assert len(list(folder.glob("*.ipynb"))) == 11

    (folder / "01_quickstart.ipynb").write_text("mine")
    (folder / "course.py").unlink()
    assert main(["examples", str(folder)]) == 0
    assert "yours differ: 01_quickstart.ipynb. " in capsys.readouterr().out
    assert (folder / "01_quickstart.ipynb").read_text() == "mine"
    assert (folder / "course.py").is_file()


def test_a_file_is_no_folder(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["examples", str(tmp_path / "notes")]) == 2
    assert "Name a folder of yours" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"
