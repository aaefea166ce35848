"""A text file, perhaps packed, read as lines or as blocks of lines."""

import codecs
import io
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from lowcross.errors import InputError
from lowcross.tables import formats

MAX_LINE = 1 << 20  # characters
SKIP_REMEDY = "To train or evaluate without such rows, pass --skip-bad-rows."
_BLOCK = 1 << 17  # characters


class DamagedError(InputError):
    """Packed data is cut off or damaged."""


class TextFile:
    """With `skip_bad`, a damaged packed file gives its whole lines before the damage."""

    def __init__(self, path: Path, packing: str | None, encoding: str, skip_bad: bool) -> None:
        self.path, self.packing, self.skip_bad = path, packing, skip_bad
        self.encoding = _codec(encoding)
        self.damage = ""  # the end of the warning about skipped rows, if the packed data is damaged
        self._readable = path  # or the scratch file that `rewrite` made
        with suppress(OSError), self.stream() as stream:  # Damage is reported later, with its line.
            formats.refuse_foreign(str(path), stream.read(formats.START_BYTES))
        if skip_bad and packing:
            try:
                deque(self.blocks(), maxlen=0)
            except DamagedError:
                self.damage = f", and whatever followed the damage to its {packing} data"
                self.rewrite(self._lines_before_damage())

    def stream(self) -> Any:
        """The unpacked bytes, as an Arrow stream."""
        return pa.input_stream(self._readable, compression=self.packing)

    def _open(self, errors: str) -> IO[str]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return io.TextIOWrapper(self.stream(), encoding, errors, newline="")

    def lines(self, errors: str = "strict") -> Iterator[str]:
        """Each line with its ending. `errors` says what becomes of bytes that the encoding does not allow."""
        number = 1
        try:
            with self._open(errors) as file:
                while line := file.readline(MAX_LINE + 2):
                    if len(line) > MAX_LINE and len(line.rstrip("\r\n")) > MAX_LINE:
                        raise InputError(
                            f"{self.path}, line {number} is too long: it is longer than the limit,"
                            f" {MAX_LINE:,} characters. Shorten it, or save the table as Parquet."
                        )
                    yield line
                    number += 1
        except UnicodeError:
            raise self.wrong_encoding("some of its bytes are not valid characters") from None
        except OSError as error:
            if not self.packing:
                raise InputError(f"cannot read {self.path}: {error}.") from None
            raise DamagedError(
                f"{self.path}, line {number}: the {self.packing} data is cut off or damaged."
                " Copy the file again or, to train or evaluate on what is there, pass --skip-bad-rows."
            ) from None

    def blocks(self) -> Iterator[str]:
        """Many whole lines at a time, which is far quicker. Bytes that are not text are replaced."""
        try:
            with self._open("replace") as file:
                while block := file.read(_BLOCK):
                    rest = file.readline(MAX_LINE + 2)
                    begun = len(block) - max(block.rfind("\n"), block.rfind("\r")) - 1
                    if begun + len(rest.rstrip("\r\n")) > MAX_LINE:
                        raise OSError("a line is too long")
                    yield block + rest
        except (OSError, UnicodeError) as error:
            deque(self.lines("replace"), maxlen=0)  # This meets the same fault, and names its line.
            raise InputError(f"cannot read {self.path}: {error}.") from None

    def _lines_before_damage(self) -> Iterator[str]:
        with suppress(DamagedError):
            yield from self.lines()

    def rewrite(self, lines: Iterable[str]) -> None:
        """From now on, read these lines in place of the file's. They are kept in a packed scratch file."""
        folder = tempfile.mkdtemp(prefix="lowcross-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        copy = Path(folder) / "copy"
        with io.TextIOWrapper(pa.output_stream(copy, compression="zstd"), "utf-8", newline="") as file:
            file.writelines(lines)
        self._readable, self.packing, self.encoding = copy, "zstd", "utf-8"

    def wrong_encoding(self, sign: str) -> InputError:
        """The error for bytes that are not text."""
        return InputError(
            f"{self.path} is not {self.encoding} text or Parquet: {sign}. Mend it, or name its encoding,"
            " as in --encoding gbk, --encoding cp1252 or --encoding utf-16."
        )

    def omissions(self, bad_rows: int) -> str:
        """What was skipped, given how many whole rows were. The row that damage cut off is one more."""
        count = bad_rows + bool(self.damage)
        return f"{count:,} bad rows were skipped{self.damage}" if count else ""


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown. Try utf-8, gbk, cp1252 or utf-16.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
