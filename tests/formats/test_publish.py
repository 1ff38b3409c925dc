from pathlib import Path

import pytest

from deltaloom.errors import OptionError
from deltaloom.formats.publish import publish


def write(target, text, **options):
    with publish(target, **options) as draft:
        (draft / text).write_text(text)


def contents(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_a_folder_appears_only_when_whole_and_is_replaced_only_if_asked(tmp_path):
    with publish(target := tmp_path / "runs" / "out") as draft:
        (draft / "old").touch()
        assert not target.parent.exists()
    with pytest.raises(OptionError, match="already exists"):
        write(target, "new")
    assert contents(tmp_path) == ["runs", "runs/out", "runs/out/old"]
    write(target, "new", replace=True)
    assert contents(tmp_path) == ["runs", "runs/out", "runs/out/new"]


def test_an_interruption_leaves_nothing_and_loses_nothing(tmp_path):
    write(tmp_path / "out", "old")
    for name in "out", "runs/other":
        with pytest.raises(KeyboardInterrupt), publish(tmp_path / name, replace=True) as draft:
            (draft / "new").touch()
            raise KeyboardInterrupt
    assert contents(tmp_path) == ["out", "out/old"]


def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    write(tmp_path / "out", "old")
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda path, to: rename(path, to if path.name != "new" else to / "no" / "such"))
    with pytest.raises(FileNotFoundError):
        write(tmp_path / "out", "new", replace=True)
    assert contents(tmp_path) == ["out", "out/old"]


def test_a_folder_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(OptionError, match="already exists"), publish(tmp_path / "out"):
        write(tmp_path / "out", "other")
    assert contents(tmp_path) == ["out", "out/other"]


def test_a_link_is_followed_and_an_empty_folder_is_free(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and contents(tmp_path / "real") == ["new"]


@pytest.mark.parametrize(("name", "message"), [("file", "is a file"), ("file/out", "not a folder"), (".", "working")])
def test_a_target_that_cannot_be_replaced_is_refused_before_the_work(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match=message), publish(Path(name), replace=True):
        pytest.fail("the work began")
