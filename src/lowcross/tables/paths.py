"""Finds the files that paths, folders and globs stand for."""

import glob
import os
from pathlib import Path
from typing import Any

from lowcross.errors import InputError
from lowcross.files import as_path

_SUFFIXES = ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".gz", ".parquet", ".parq", ".pq")


def expand_paths(data: Any) -> list[Path] | None:
    """The files that paths, folders and globs stand for, in order; None if the data is a frame."""
    entries = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | os.PathLike) for e in entries):
        return None
    files: list[Path] = []
    for entry in entries:
        path = as_path(entry)
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = [file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])]
        if not found:
            problem = "holds no CSV, TSV or Parquet files" if matches else "does not exist"
            raise InputError(f"{entry} {problem}. Check the path.")
        files += dict.fromkeys(found)  # `**` matches a folder and its files too
    if not files:
        raise InputError("no data was given.")
    return files


def _folder_files(folder: Path) -> list[Path]:
    """Data files at any depth, without hidden ones and markers such as _SUCCESS."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and (path.suffix.lower() in _SUFFIXES or path.suffix[1:].isdigit())
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and path.stat().st_size
    )
