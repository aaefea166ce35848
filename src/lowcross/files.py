"""Writing files and folders so that a reader, or a crash, finds either the old one or the whole new one.

Each is written in a hidden folder of drafts beside its place, which is locked while its writer lives.
"""

import ctypes
import errno
import hashlib
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from lowcross.errors import InputError

AnyPath = str | os.PathLike[str]
DataPath = os.PathLike[str]  # `Path` gives the local file, and `str` its name, which may be a URL

LOCK = "lowcross.lock"
_DRAFTS = ".lowcross-drafts-"
_NEW, _OLD = "new", "old"  # in a folder of drafts: what is being written, and the folder that it replaces
_LOCKING_SECONDS = 60  # A writer locks its folder of drafts within this time of making it.
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers


def digest(path: DataPath) -> str:
    """A file's SHA-256."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_path(name: AnyPath) -> Path:
    """A path that the user gave, in which ~ is their home folder."""
    if scheme := re.match(r"[a-z][a-z0-9]+(?=:/)", str(name)):  # A `Path` keeps only one of the slashes.
        raise InputError(
            f"{scheme[0]}:// is not taken here. Tables may be s3:// or gs:// URLs, given as text. Models,"
            " configs and outputs are local paths."
        )
    return Path(name).expanduser()


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, or raise `TimeoutError`. If the block leaves the folder empty, it is deleted."""
    lock = FileLock(folder / LOCK)
    lock.acquire(blocking=False)
    try:
        yield
    finally:
        with suppress(OSError):
            if [entry.name for entry in folder.iterdir()] == [LOCK]:
                try:
                    (folder / LOCK).unlink()
                except PermissionError:  # Windows cannot delete a file that is open.
                    lock.release()
                    (folder / LOCK).unlink(missing_ok=True)
                folder.rmdir()
        lock.release()


@contextmanager
def drafts(parent: Path, mode: int = 0o777) -> Iterator[Path]:
    """An empty folder under `parent`, deleted after the block or, if that is killed, by a later one."""
    parent.mkdir(parents=True, exist_ok=True)
    recover(parent)
    folder = parent / f"{_DRAFTS}{secrets.token_hex(6)}"
    folder.mkdir(mode)
    with locked(folder):
        (folder / _NEW).mkdir()
        try:
            yield folder / _NEW
        finally:
            _settle(folder)


def _own_drafts(parent: Path) -> list[Path]:
    """The user's folders of drafts. A new one without a draft is left out, as it may not be locked yet."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    paths = []
    for folder in parent.glob(f"{_DRAFTS}*"):
        with suppress(OSError):
            status, begun = folder.lstat(), any(entry.name != LOCK for entry in folder.iterdir())
            if status.st_uid == user and (begun or time.time() - status.st_mtime > _LOCKING_SECONDS):
                paths.append(folder)
    return paths


def recover(parent: Path) -> None:
    """Clear what killed writers left in a folder, and put back what they had moved aside."""
    for folder in _own_drafts(parent):
        with suppress(OSError), locked(folder):  # A living writer holds its lock.
            _settle(folder)


def _settle(folder: Path) -> None:
    """Empty a folder of drafts. A replaced folder first hands over whatever its successor lacks."""
    for old in folder.glob(f"{_OLD}/*"):
        path = folder.parent / old.name
        if not path.exists():
            old.rename(path)
            continue
        for entry in list(old.iterdir()):
            if not os.path.lexists(path / entry.name):
                entry.rename(path / entry.name)
    with suppress(OSError):  # In one move, so that a half-deleted folder is never put back.
        (folder / _OLD).rename(folder / _NEW / _OLD)
    for name in (_OLD, _NEW):
        shutil.rmtree(folder / name, ignore_errors=True)


def located(path: Path) -> Path:
    """Where a folder is: in its place, unless a writer has moved it aside and has not yet replaced it."""
    if path.exists():
        return path
    place = path.resolve()
    moved = (folder / _OLD / place.name for folder in _own_drafts(place.parent))
    return next((old for old in moved if old.exists()), path)


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Name this path in the error of a failed write, which would name a draft or nothing."""
    try:
        yield
    except OSError as error:
        unnamed = error.filename is None and error.errno in _NO_ROOM
        if error.errno and (unnamed or _DRAFTS in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A draft to write to, which replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device. Give the name of a file.")
    place = path.resolve()
    with writing(path), drafts(place.parent) as folder:
        draft = folder / place.name
        yield draft
        flush(draft)
        draft.replace(place)


def write_text(path: Path, text: str) -> None:
    """Replace a file with this text."""
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft to fill, which replaces `path` if the block succeeds. Files with other names are kept."""
    place = path.resolve()
    with writing(path), drafts(place.parent) as folder:
        draft, old = folder / "draft", folder.with_name(_OLD) / place.name
        draft.mkdir()
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                flush(file)
        if place.exists():
            old.parent.mkdir()
            draft.rename(old)
            if _exchange(old, place):
                return
            old.rename(draft)
            place.rename(old)
        draft.rename(place)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
