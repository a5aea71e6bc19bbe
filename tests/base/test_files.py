import fcntl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from recallbench.base import files
from recallbench.base.errors import BadInput
from recallbench.base.files import (
    require_unused,
    reserved,
    staged_file,
    staged_folder,
    staged_new_file,
    sweep,
    write_text,
)

WRITER = """
import sys, pathlib
from recallbench.base import files
with getattr(files, sys.argv[1])(pathlib.Path(sys.argv[2])) as scratch:
    (scratch / "part" if scratch.is_dir() else scratch).write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def another_command(stage, path):
    """It is halfway through writing `path`, and finishes at the end of the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", WRITER, stage.__name__, path], stdin=pipe, stdout=pipe) as process:
        assert process.stdout.readline()
        yield process


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), staged_file(path) as scratch:
        scratch.write_text("new")
        raise ZeroDivisionError
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(BadInput, match="already exists"), staged_folder(path) as scratch:
        (scratch / "ours").touch()
        path.mkdir()
        (path / "theirs").touch()
    assert [file.name for file in tmp_path.rglob("*")] == ["out", "theirs"]


@pytest.mark.parametrize("stage", [staged_file, staged_folder])
def test_the_next_write_removes_what_a_killed_command_left_and_nothing_else(tmp_path, stage):
    (tmp_path / ".mine.0123abcd.partial").touch()
    with another_command(stage, tmp_path / "running"):
        with another_command(stage, tmp_path / "killed") as killed:
            killed.kill()
        write_text(tmp_path / "next", "")
    assert names(tmp_path) == [".mine.0123abcd.partial", "next", "running"]
    assert [path.read_text() for path in (tmp_path / "running", *tmp_path.glob("*/part")) if path.is_file()] == [
        "theirs"
    ]


def test_a_folder_is_refused_while_another_command_makes_it_and_free_once_that_is_killed(tmp_path):
    with another_command(staged_folder, tmp_path / "out" / "first") as other:
        with pytest.raises(BadInput, match="Another command is making"):
            require_unused(tmp_path / "out" / "first")
        other.kill()
    with reserved(tmp_path / "out"), pytest.raises(BadInput, match="Another command is making"):
        require_unused(tmp_path / "out")
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], [])


CLAIMS = pytest.mark.parametrize("claim", [reserved, staged_folder, staged_new_file])


def just_before_locking(monkeypatch, act):
    lock = files.scratch_beside

    def act_first(path):
        monkeypatch.setattr(files, "scratch_beside", lock)
        act()
        return lock(path)

    monkeypatch.setattr(files, "scratch_beside", act_first)


@CLAIMS
def test_a_command_that_locks_just_after_anothers_check_keeps_the_path(tmp_path, monkeypatch, claim):
    with ExitStack() as other:
        just_before_locking(monkeypatch, lambda: other.enter_context(reserved(tmp_path / "out")))
        with pytest.raises(BadInput, match="Another command is making"), claim(tmp_path / "out"):
            raise AssertionError


@CLAIMS
def test_what_is_finished_just_after_anothers_check_is_kept(tmp_path, monkeypatch, claim):
    just_before_locking(monkeypatch, lambda: write_text(tmp_path / "out", "theirs"))
    with pytest.raises(BadInput, match="already exists"), claim(tmp_path / "out"):
        raise AssertionError
    assert (names(tmp_path), (tmp_path / "out").read_text()) == (["out"], "theirs")


def test_of_commands_that_all_lock_before_any_looks_exactly_one_goes_on(tmp_path, monkeypatch):
    lock, in_step, waited = files.scratch_beside, threading.Barrier(4, timeout=60), set()

    @contextmanager
    def lock_together(path):
        first = threading.get_ident() not in waited
        waited.add(threading.get_ident())
        if first:
            in_step.wait()
        with lock(path) as scratch:
            if first:
                in_step.wait()
            yield scratch

    def command(name):
        with reserved(tmp_path / "out"):
            write_text(tmp_path / "out" / name, "")

    monkeypatch.setattr(files, "scratch_beside", lock_together)
    with ThreadPoolExecutor(4) as pool:
        errors = [ended.exception() for ended in [pool.submit(command, name) for name in "abcd"]]
    assert sum(isinstance(error, BadInput) for error in errors) == 3
    assert names(tmp_path / "out") == ["abcd"[errors.index(None)]]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(BadInput, match="already exists"), staged_new_file(tmp_path / "out") as scratch:
        scratch.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert (names(tmp_path), (tmp_path / "out").read_text()) == (["out"], "theirs")


def test_a_sweep_between_making_a_lock_and_taking_it_does_no_harm(tmp_path, monkeypatch):
    def sweep_first(*given):
        monkeypatch.undo()
        assert (sweep(tmp_path), names(tmp_path)) == ([], [])
        fcntl.flock(*given)

    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with staged_folder(tmp_path / "out") as scratch:
        (scratch / "ours").touch()
        assert sweep(tmp_path) == ["out"]
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["ours"])


def test_a_link_to_an_empty_folder_is_written_through(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    with staged_folder(tmp_path / "link") as scratch:
        (scratch / "ours").touch()
    assert names(tmp_path / "disk") == ["ours"]


def test_the_working_folder_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match="Name a folder inside it"), staged_folder(Path()):
        raise AssertionError
