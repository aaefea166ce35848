"""Lists and downloads the objects that an s3:// or gs:// URL names, through Arrow's file systems.

A table is read several times, so each object is downloaded once and then read as any file is.
"""

import os
import re
import shutil
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from lowcross.errors import InputError, first_line, megabytes, without_credentials
from lowcross.files import drafts, writing
from lowcross.progress import logger

# A secret and a path may both hold / and @. A question mark is a wildcard, unless an option follows it.
_URL = re.compile(
    r"(?s)(?P<scheme>s3|gs)://(?:(?P<user>[^/@:]*)(?::(?P<secret>.*?))?@(?![^/]*@))?"
    r"(?P<path>.*?)(?:\?(?P<options>[\w-]+=.*))?"
)
_DEFAULTS = {"gs": "retry_limit_seconds=15"}  # Arrow would go on trying for a quarter of an hour.
_AT_ONCE, _BLOCK = 8, 8 << 20  # downloads, and the bytes of one request
_REMEDIES = {
    "ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|PERMISSION_DENIED|UNAUTHENTICATED": (
        "Access was refused. Check the credentials, and that they may list and read it."
    ),
    "NETWORK_CONNECTION|UNAVAILABLE|DEADLINE": "The server cannot be reached. Check the endpoint.",
    "": "Check the URL.",
}


def is_url(data: Any) -> bool:
    """Whether this names objects in a bucket."""
    return isinstance(data, str) and bool(_URL.fullmatch(data))


@dataclass(frozen=True)
class Download(os.PathLike[str]):
    """It opens as the local copy of an object, and is shown as the object's URL."""

    bucket: "Bucket"  # The copy lasts as long as this does.
    key: Path
    copy: Path

    def __fspath__(self) -> str:
        return str(self.copy)

    def __str__(self) -> str:
        return self.bucket.name(self.key)


def as_written(data: str | os.PathLike[str]) -> str:
    """A path or a URL as a config file keeps it: with the options that lead to it, but no credentials."""
    return without_credentials(data.bucket.url(data.key) if isinstance(data, Download) else str(data))


class Bucket:
    """Its objects and folders are paths that begin with its name. `path` is the one in the URL."""

    def __init__(self, url: str) -> None:
        from pyarrow import fs  # slow to import, and local files do not need it

        parts = _URL.fullmatch(url)
        assert parts
        self._scheme, self._options, self.path = parts["scheme"], parts["options"], Path(parts["path"])
        login = ":".join(quote(unquote(text), safe="") for text in parts.group("user", "secret") if text)
        self._login = f"{login}@" if login else ""
        self._sizes: dict[Path, int] = {}  # of the objects that were seen
        self._entries: dict[Path, set[Path]] = {}  # those seen in each folder that was seen
        self._listed: set[Path] = set()  # the folders below which everything was seen
        if not self.path.parts or self.path.root or not re.fullmatch(r"[\w.-]+", self.path.parts[0]):
            raise InputError(f"a URL begins with the name of a bucket, as in {self._scheme}://logs/clicks.")
        options = filter(None, [self._options, _DEFAULTS.get(self._scheme)])  # Arrow takes the first of two.
        with self.reading():
            root = f"{self._scheme}://{self._login}{self.path.parts[0]}?{'&'.join(options)}"
            self._system = fs.FileSystem.from_uri(root)[0]

    def name(self, path: Path) -> str:
        """What messages call a path."""
        return f"{self._scheme}://{path.as_posix()}"

    def url(self, path: Path) -> str:
        """All that it takes to reach a path."""
        options = f"?{self._options}" if self._options else ""
        return f"{self._scheme}://{self._login}{path.as_posix()}{options}"

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn Arrow's errors into the user's."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            if getattr(error, "filename", None):  # The local disk is at fault.
                raise
            cause = first_line(error).rstrip(". ")
            remedy = next(text for signs, text in _REMEDIES.items() if re.search(signs, cause))
            raise InputError(f"cannot read {self.name(self.path)} ({cause}). {remedy}") from None

    def _note(self, found: list[Any]) -> None:
        """Remember Arrow's descriptions. A folder may be known only by what lies in it."""
        for entry in found:
            path = Path(entry.path)
            if entry.is_file:
                self._sizes[path] = entry.size
            elif entry.type.name == "Directory":
                self._entries.setdefault(path, set())
            else:
                continue
            for below, folder in pairwise([path, *path.parents[:-1]]):
                self._entries.setdefault(folder, set()).add(below)

    def exists(self, path: Path) -> bool:
        """Whether there is such an object or folder."""
        if path not in self._sizes and path not in self._entries and self._listed.isdisjoint(path.parents):
            self._note([self._system.get_file_info(path.as_posix())])
        return path in self._sizes or path in self._entries

    def size(self, path: Path) -> int | None:
        """The bytes of an object, or None if there is none."""
        return self._sizes.get(path) if self.exists(path) else None

    def _list(self, folder: Path) -> list[Path]:
        """A folder's entries. It is listed to its full depth, or else Arrow misses Google's folders."""
        from pyarrow.fs import FileSelector

        is_folder = self.exists(folder) and folder in self._entries
        if is_folder and self._listed.isdisjoint([folder, *folder.parents]):
            try:
                self._note(self._system.get_file_info(FileSelector(folder.as_posix(), recursive=True)))
            except FileNotFoundError:  # Arrow 18 takes any path in a missing bucket of Google's for a folder.
                raise InputError(f"the bucket {self.name(Path(folder.parts[0]))} does not exist.") from None
            self._listed.add(folder)
        return sorted(self._entries.get(folder, ()))

    def walk(self, top: Path) -> list[Path]:
        """A path and all that lies below it, apart from what is hidden."""
        shown = (entry for entry in self._list(top) if entry.name[0] != ".")
        return [top, *(path for entry in shown for path in self.walk(entry))]

    def glob(self, pattern: Path) -> list[Path]:
        """The objects and folders that match, as they would on a disk."""
        matches = [Path(pattern.parts[0])]
        for level in pattern.parts[1:]:
            if level == "**":
                matches = [path for match in matches for path in self.walk(match)]
            elif re.search(r"[*?[]", level):
                entries = (path for match in matches for path in self._list(match))
                shown = (path for path in entries if level[0] == "." or path.name[0] != ".")
                matches = [path for path in shown if fnmatchcase(path.name, level)]
            else:
                matches = [match / level for match in matches]
        return sorted(filter(self.exists, set(matches)))

    def holds(self, folder: Path, pattern: str) -> bool:
        """Whether anything in a folder matches. One above the user's own may be closed to them."""
        with suppress(OSError):
            return bool(self.glob(folder / pattern))
        return False

    def download(self, keys: list[Path]) -> list[Download]:
        """Copy these objects to a private folder among the temporary files."""
        held = ExitStack()
        weakref.finalize(self, held.close)
        folder = held.enter_context(drafts(Path(gettempdir()), 0o700))
        downloads = [Download(self, key, folder / str(number) / key.name) for number, key in enumerate(keys)]
        size = megabytes(sum(self._sizes[key] for key in keys))
        logger.info(f"Downloading {size} from {self.name(self.path)}")
        with writing(gettempdir()), ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(self._fill, downloads))

    def _fill(self, download: Download) -> Download:
        download.copy.parent.mkdir()
        remote = self._system.open_input_stream(download.key.as_posix(), compression=None)
        with remote, download.copy.open("wb") as copy:
            shutil.copyfileobj(remote, copy, _BLOCK)
        return download
