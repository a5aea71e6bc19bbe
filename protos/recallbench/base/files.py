"""Files and folders that appear whole or not at all.

Each is written under a scratch name, beside a lock that the system frees however the process ends. So the next
command can tell what a killed one left from what a running one is writing, and removes it.
"""

import fcntl
import functools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import platformdirs

from recallbench.base.errors import BadInput

_LOCK_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial\.lock", re.DOTALL)


def cache_folder(part: str) -> Path:
    """Where one kind of recomputable file is kept. `RECALLBENCH_CACHE` moves all of them."""
    folder = Path(os.environ.get("RECALLBENCH_CACHE") or platformdirs.user_cache_dir("recallbench")) / part
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_unused(path: Path) -> None:
    """Refuse an output path that holds something, or that another command is making. An empty folder holds nothing."""
    path_itself = path.resolve()
    if path_itself.name in sweep(path_itself.parent):
        raise BadInput(f"Another command is making {path}. Wait for it, or choose another name.")
    sweep(path)
    _require_empty(path)


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keep other commands from an unused folder that will be filled in place, a run at a time."""
    require_unused(path)
    # It may be a volume on a read-only disk, where there is no room for a lock beside it.
    fixed = path.is_dir() and not os.access(path.resolve().parent, os.W_OK)
    with nullcontext() if fixed else _claimed(path):
        yield


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    target = path.resolve()
    _sweep_once(target.parent)
    with scratch_beside(target) as scratch:
        yield scratch
        scratch.replace(target)


@contextmanager
def staged_new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds. It never replaces anything."""
    with _claimed(path) as scratch:
        yield scratch
        _require_empty(path)
        scratch.replace(path.resolve())


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` if the block succeeds. It never replaces anything."""
    target = path.resolve()
    if target.is_mount() or target == Path.cwd():
        raise BadInput(f"{path} is the working folder or a mount point, so it cannot be made. Name a folder inside it.")
    with _claimed(path) as scratch:
        scratch.mkdir()
        yield scratch
        try:
            scratch.rename(target)
        except OSError:
            _require_empty(path)
            raise


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a free name for a file or folder, which is removed afterwards. Meanwhile `path` counts as being made."""
    # A rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        lock = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial.lock")
        try:
            with lock.open("wb") as held:
                # Where a file system has no locks, `sweep` gets none either, and removes nothing.
                with suppress(OSError):
                    fcntl.flock(held, fcntl.LOCK_EX)
                # A sweep may have removed the lock before it was taken. Another may still be about to remove what
                # has that name, so the next attempt takes a new one.
                if lock.exists():
                    yield lock.with_suffix("")
                    return
        finally:
            _discard(lock)


def sweep(folder: Path) -> list[str]:
    """Remove what killed commands left in a folder, and give the names that running ones are making there."""
    being_made = []
    for lock in folder.glob(".*.partial.lock"):
        if named := _LOCK_NAME.fullmatch(lock.name):
            with suppress(OSError), lock.open("rb") as held:
                try:
                    fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    being_made.append(named[1])
                else:
                    _discard(lock)
    return being_made


# A log's folder gains a file each second, and listing it for every one would take time in their square.
_sweep_once = functools.lru_cache(sweep)


@contextmanager
def _claimed(path: Path) -> Iterator[Path]:
    """`scratch_beside` an unused path. Of commands that ask at the same instant, exactly one gets it."""
    target = path.resolve()
    while True:
        require_unused(path)
        with scratch_beside(target) as scratch:
            # Each looks after it has locked, so of two at least one sees the other, and lets go to ask again.
            if sweep(target.parent).count(target.name) <= 1:
                # Another may have come and gone since the first look.
                _require_empty(path)
                yield scratch
                return


def _discard(lock: Path) -> None:
    scratch = lock.with_suffix("")
    if scratch.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        scratch.unlink(missing_ok=True)
    # On NFS a file that is still mapped outlasts its removal. The lock then stays, for a later sweep.
    if not scratch.exists():
        lock.unlink(missing_ok=True)


def _require_empty(path: Path) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise BadInput(f"{path} already exists. Choose another name, or remove it first.")
