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
from typing import Any

import pyarrow as pa

from lowcross.errors import InputError
from lowcross.files import DataPath
from lowcross.tables import formats

MAX_LINE = 1 << 20  # characters
SKIP_REMEDY = "To train or evaluate without such rows, pass --skip-bad-rows."
BLOCK_BYTES = 1 << 20
_BOM = "\ufeff"  # In any encoding, it is no part of a file's text.


class DamagedError(InputError):
    """Packed data is cut off or damaged."""


class TextFile:
    """With `skip_bad`, a damaged packed file gives its whole lines before the damage."""

    def __init__(self, path: DataPath, packing: str | None, encoding: str, skip_bad: bool) -> None:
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

    def lines(self, errors: str = "strict") -> Iterator[str]:
        """Each line with its ending. `errors` says what becomes of bytes that the encoding does not allow."""
        number = 1
        try:
            with io.TextIOWrapper(self.stream(), self.encoding, errors, newline="") as file:
                while line := file.readline(MAX_LINE + 2).removeprefix(_BOM if number == 1 else ""):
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

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[bytes]:
        """Many whole lines at a time, in UTF-8, which is far quicker. A file in UTF-8 is not checked."""
        try:
            with pa.transcoding_input_stream(self.stream(), self.encoding, "utf-8") as stream:
                rest, more = stream.read(3).removeprefix(_BOM.encode()), stream.read(size)
                while rest or more:
                    # A carriage return at the very end may be the first half of a line's ending.
                    end = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
                    if not (following := stream.read(size)):  # The last line needs no ending.
                        end = len(more)
                    block = rest + memoryview(more)[: end or None]
                    if _has_long_line(block):
                        raise OSError("a line is too long")
                    is_whole = end or not following
                    rest, more = more[end:] if is_whole else block, following
                    if is_whole:
                        yield block
        except (OSError, UnicodeError) as error:
            # This meets the same fault, and names its line.
            deque(self.lines("strict" if isinstance(error, UnicodeError) else "replace"), maxlen=0)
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


def _has_long_line(block: bytes) -> bool:
    half = MAX_LINE // 2  # A line over the limit covers one such stretch whole.
    if all(block.find(b"\n", at, at + half) >= 0 for at in range(0, len(block) - half + 1, half)):
        return False
    return any(len(line.decode(errors="replace")) > MAX_LINE for line in block.splitlines())


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown. Try utf-8, gbk, cp1252 or utf-16.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
