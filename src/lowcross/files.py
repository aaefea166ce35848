"""Writing files and folders so that a reader, or a crash, finds either the old one or the whole new one."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lowcross.errors import InputError

AnyPath = str | os.PathLike[str]


def digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_path(name: AnyPath) -> Path:
    """A path that the user gave, in which ~ is their home folder."""
    return Path(name).expanduser()


def _beside(path: Path) -> Path:
    """A hidden name that keeps the suffix, by which some writers choose their format."""
    return path.with_name(f".{secrets.token_hex(4)}.{path.name[-100:]}")


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A draft to write to, which replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device. Give the name of a file.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _beside(path)
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a file with this text."""
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def new_folder(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A draft to fill, which replaces `path` if the block succeeds. Files with other names are kept.

    The draft lies beside `path`, or in `scratch`, a folder on the same disk.
    """
    path = path.resolve()
    draft = _beside(scratch / path.name if scratch else path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                flush(file)
        if not path.exists():
            draft.rename(path)
            return
        former = path.rename(_beside(path))
        try:
            draft.rename(path)
        finally:
            if not path.exists():  # interrupted between the two moves
                former.rename(path)
        for entry in former.iterdir():
            if not (path / entry.name).exists():
                entry.rename(path / entry.name)
        shutil.rmtree(former)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
