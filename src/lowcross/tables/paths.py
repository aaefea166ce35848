"""Finds the files that paths, folders, globs and URLs stand for, and the columns in their folders' names."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from lowcross.errors import InputError, listing
from lowcross.files import DataPath, as_path
from lowcross.progress import logger
from lowcross.tables import formats
from lowcross.tables.remote import Bucket, Download, is_url

_DATA = (*formats.DELIMITED, *formats.PARQUET, *formats.JSON_LINES)
# What marks the top folder of a table that keeps the files of its earlier versions.
_VERSIONED = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json*": "an Iceberg"}


def expand_paths(data: Any) -> list[DataPath] | None:
    """The files that paths, folders, globs and URLs stand for, in order; None if the data is a frame."""
    entries = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | os.PathLike) for e in entries):
        return None
    files: list[DataPath] = []
    for entry in entries:
        if is_url(entry):
            files += _download(Bucket(entry))
        elif (path := as_path(entry)).exists() and not path.is_dir():
            if len(entries) == 1 or not _is_marker(Path(path.name)):  # A shell's * matches markers too.
                files.append(path)
        else:
            files += _search(path, str(entry))
    if not files:
        raise InputError("no data was given.")
    return files


def partition_values(path: DataPath) -> dict[str, str | None]:
    """The columns that a file has by lying in folders such as region=north, as Hive and Spark write them."""
    levels = (folder.partition("=") for folder in Path(str(path)).parts[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in levels
        if key and equals
    }


def _search(path: Path, entry: str) -> list[Path]:
    """The data files of a folder or a glob."""
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(f"{entry} does not exist. Check the path.")
    top = next(folder for folder in (path, *path.parents) if folder.exists())
    # `**` matches a folder and its files too.
    every = dict.fromkeys(
        file for match in matches for file in (sorted(_walk(match)) if match.is_dir() else [match])
    )
    _refuse_versioned_tables(map(Path.absolute, every))
    files = [file for file in every if not file.is_file() or file.stat().st_size]
    return _choose(entry, top, set(matches), files)


def _download(bucket: Bucket) -> list[Download]:
    """The same for a URL, which may also name one object."""
    path, entry = bucket.path, bucket.name(bucket.path)
    with bucket.reading():
        if bucket.size(path) is not None:
            return bucket.download([path])
        matches = [path] if bucket.exists(path) else bucket.glob(path)
        if not matches:
            root = Path(path.parts[0])
            missing = entry if bucket.exists(root) else f"the bucket {bucket.name(root)}"
            raise InputError(f"{missing} does not exist. Check the URL.")
        top = next(folder for folder in (path, *path.parents) if bucket.exists(folder))
        files = [file for file in dict.fromkeys(chain(*map(bucket.walk, matches))) if bucket.size(file)]
        _refuse_versioned_tables(files, bucket.holds, bucket.name)
        return bucket.download(_choose(entry, top, set(matches), files))


def _choose(entry: str, top: Path, matched: set[Path], files: list[Path]) -> list[Path]:
    """Those of the files that hold data. A warning names the others, apart from markers."""
    files = [file for file in files if not _is_marker(file.relative_to(top))]
    shown = [file for file in files if not _is_passed_over(file.relative_to(top), file in matched)]
    chosen = [file for file in shown if file in matched or _is_data(file)]
    if not chosen:  # A .json file is data only if it stands alone. Beside other data, it is metadata.
        chosen = [file for file in shown if file.suffix.lower() == ".json"]
    if not chosen:  # Opening a file of an unsupported format gives an error that names the format.
        chosen = [file for file in shown if file.suffix.lower() in formats.UNSUPPORTED]
    taken = set(chosen)
    others = listing(file.relative_to(top) for file in files if file not in taken)
    if not chosen:
        only = f", only {others}" if others else ""
        raise InputError(f"{entry} holds no CSV, TSV, JSON Lines or Parquet files{only}. Check the path.")
    if others:
        logger.warning(f"{entry}: these files are not read: {others}. To read one, give its own path.")
    return [file for file in files if file in taken]


def _walk(top: Path) -> Iterator[Path]:
    """The files at any depth. A link to a folder is followed, unless that folder was already seen."""

    def fail(error: OSError) -> NoReturn:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for folder, below, names in os.walk(top, onerror=fail, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            below.clear()
            continue
        seen.add(real)
        below[:] = sorted(name for name in below if not name.startswith("."))
        yield from (Path(folder, name) for name in names)


def _is_data(file: Path) -> bool:
    suffix, packing = formats.suffixes(file)
    return suffix in _DATA or suffix[1:].isdigit() or packing is not None


def _is_set_aside(name: str) -> bool:
    """Whether Hadoop's convention hides this file or folder, as it hides _SUCCESS and _temporary."""
    return name.startswith("_") and "=" not in name


def _is_passed_over(file: Path, matched: bool) -> bool:
    """Whether a file is set aside. A glob that matches the file itself overrules the file's own name."""
    return any(map(_is_set_aside, file.parent.parts if matched else file.parts))


def _is_marker(file: Path) -> bool:
    """Whether a file is hidden, a checksum or a marker such as _SUCCESS, which never hold rows."""
    if file.name.startswith(".") or file.suffix == ".crc":
        return True
    return any(map(_is_set_aside, file.parts)) and not (file.suffix and _is_data(file))


def _holds(folder: Path, pattern: str) -> bool:
    return bool(glob.glob(pattern, root_dir=folder))  # noqa: PTH207


def _refuse_versioned_tables(
    files: Iterable[Path], holds: Callable[[Path, str], bool] = _holds, name: Callable[[Path], str] = str
) -> None:
    folders = {file.parent for file in files}
    for folder in sorted({above for below in folders for above in (below, *below.parents) if above.parts}):
        for marker, kind in _VERSIONED.items():
            if holds(folder, marker):
                raise InputError(
                    f"{name(folder)} is {kind} table, whose files also hold deleted and replaced rows. Export"
                    " its current rows to Parquet, or read it with its own library and pass the frame."
                )
