"""Outputs appear whole or not at all."""

import os
import subprocess
import sys

import pytest

from jaxvae.files import atomic_write, remove_abandoned_drafts


@pytest.mark.parametrize("folder", [False, True])
def test_the_result_appears_at_the_end_with_the_usual_permissions(tmp_path, folder):
    usual, path = tmp_path / "usual", tmp_path / "out.mp4"
    (usual.mkdir if folder else usual.touch)()
    with atomic_write(path, folder=folder) as draft:
        (draft / "inner" if folder else draft).write_text("new")
        draft.chmod(0o700)
        assert draft.name == path.name and not path.exists()
    assert (path / "inner" if folder else path).read_text() == "new"
    assert path.stat().st_mode == usual.stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["out.mp4", "usual"]


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out") as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("follow_link", "left"), [(True, "new"), (False, "old")])
def test_links_and_the_permissions_of_what_is_replaced(tmp_path, follow_link, left):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    with atomic_write(link, follow_link=follow_link) as draft:
        draft.write_text("new")
    assert (link.read_text(), real.read_text(), link.stat().st_mode & 0o777) == ("new", left, 0o640)


def test_only_the_drafts_of_processes_that_have_ended_are_removed(tmp_path):
    code = "import os, sys, jaxvae.files as f\nwith f.atomic_write(sys.argv[1]): os._exit(0)"
    (tmp_path / "deep").mkdir()
    subprocess.run([sys.executable, "-c", code, tmp_path / "deep" / "killed"], check=True, timeout=300)
    (abandoned,) = (tmp_path / "deep").iterdir()
    of_another_machine = tmp_path / f".jaxvae-00000000-{abandoned.name.split('-')[2]}-a.partial"
    of_another_machine.mkdir()
    with atomic_write(tmp_path / "live") as draft:
        remove_abandoned_drafts(tmp_path)
        assert (abandoned.exists(), draft.exists(), of_another_machine.exists()) == (False, True, True)


def test_a_failure_names_the_output(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, atomic_write(tmp_path / "absent" / "out"):
        pass
    assert caught.value.filename == str(tmp_path / "absent" / "out")
