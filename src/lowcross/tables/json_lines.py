"""Reads JSON Lines: one object to a line, in which an absent key is a blank.

Arrow reads a block of lines at a time. It refuses a block in which a key changes type, and it rounds long
integers that stand beside fractions, so such a block is read by Python's `json` instead.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from lowcross.errors import InputError
from lowcross.tables import cells, formats, structs
from lowcross.tables.layouts import lists_like, plain
from lowcross.tables.objects import converting, to_arrow
from lowcross.tables.part import Part
from lowcross.tables.text import MAX_LINE, SKIP_REMEDY, TextFile

_BLOCK_LINES = 1024  # Arrow gives every key a cell in every row, so a block must not have many rows.
_TEXTS = pa.list_(pa.string())

Block = dict[int, str]  # lines by their numbers


def is_json(text: TextFile, first_line: str) -> bool:
    """Whether a file is JSON, by its name or by its first line that is not blank."""
    looks_like_json = re.fullmatch(r'\{\s*+".*\}|[\[{]|\[\s*+\{\s*+".*', first_line.strip())
    return formats.suffixes(Path(text.path))[0] in formats.JSON_LINES or bool(looks_like_json)


class JsonLinesFile(Part):
    """The whole file is read once to find its columns, since a key may first appear on the last line."""

    omits_blanks = True
    keeps_summaries = True  # Programs write this format, and they add no totals.

    def __init__(self, text: TextFile) -> None:
        self.text, self.path, self.name = text, text.path, str(text.path)
        self._bad_lines: set[int] = set()
        self._schemas: list[pa.Schema | None] = []  # of each block, or None if Arrow cannot read it
        kinds: dict[structs.Keys, set[pa.DataType]] = {}
        for block in self._blocks():
            for keys, kind in self._survey(block):
                kinds.setdefault(keys, set()).update({kind} - {pa.null(), pa.struct([])})
            self.check_width(len(kinds))
        self.structs = structs.parents(kinds)
        blank = {structs.dotted(keys) for keys, types in kinds.items() if not types}
        self.open_structs = self.structs | blank
        members = [
            keys for keys in kinds if keys and (kinds[keys] or structs.dotted(keys) not in self.structs)
        ]
        self.columns = list(map(structs.dotted, members))
        self._members = {structs.dotted(keys): (keys, _common_type(kinds[keys])) for keys in members}
        if not members:
            raise InputError(f"{self.path} has no JSON object with a key. Give one object a line.")

    def _blocks(self) -> Iterator[Block]:
        block, size = {}, 0
        for number, line in enumerate(self.text.lines(), 1):
            if not line.isspace():
                block[number] = line
                size += len(line)
            if len(block) == _BLOCK_LINES or size > MAX_LINE:
                yield block
                block, size = {}, 0
        if block:
            yield block

    def _survey(self, block: Block) -> list[tuple[structs.Keys, pa.DataType]]:
        """Note how a block is to be read, and return its columns with their types."""
        if (kind := _row_type(block)) is not None:
            schema = pa.schema(list(kind))
            self._schemas.append(self._schemas[-1] if self._schemas[-1:] == [schema] else schema)
            return list(structs.typed_members((), kind))
        self._schemas.append(None)
        return [
            (keys, _TEXTS if list in map(type, filled) else pa.string() if filled else pa.null())
            for keys, filled in structs.python_members((), self._objects(block), most=inf)
        ]

    def _objects(self, block: Block) -> list[dict[str, Any]]:
        rows = []
        for number, line in block.items():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                rows.append(row)
            elif self.text.skip_bad:
                self._bad_lines.add(number)
            elif line.strip() == "{" or line.lstrip().startswith("["):
                raise InputError(
                    f"{self.path}, line {number}: this is a JSON array or document, and not JSON Lines. Save"
                    ' one object a line, as pandas does with to_json(orient="records", lines=True).'
                )
            else:
                raise InputError(f"{self.path}, line {number} is not one JSON object. Mend it. {SKIP_REMEDY}")
        return rows

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        members = [self._members[name] for name in names]
        needed = {keys[0] for keys, _ in members}
        for block, schema in zip(self._blocks(), self._schemas, strict=False):
            with converting(f"{self.path}, lines {min(block)} to {max(block)}"):
                if schema is None:
                    rows = self._objects(block)
                    given = [
                        to_arrow(structs.without_dicts(structs.member(rows, keys))) for keys, _ in members
                    ]
                else:
                    table = _read(block, pa.schema(field for field in schema if field.name in needed))
                    given = [_column(table, keys, len(block)) for keys, _ in members]
                columns = [_as_type(column, kind) for column, (_, kind) in zip(given, members, strict=True)]
            yield pa.record_batch(columns, names=names)

    def omissions(self) -> str:
        return self.text.omissions(len(self._bad_lines))


def _read(block: Block, schema: pa.Schema | None = None) -> pa.Table:
    content = "".join(block.values()).encode()
    return arrow_json.read_json(
        pa.BufferReader(content),
        arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore"),
    )


def _row_type(block: Block) -> pa.DataType | None:
    """The type of a block's rows, if Arrow reads them as they were written."""
    # Before version 25, Arrow crashes the process on a block that begins with null.
    if all(line.lstrip().startswith("{") for line in block.values()):
        with suppress(pa.ArrowException, RecursionError, UnicodeError):
            rows = _read(block).to_struct_array()
            if len(rows) == len(block) and not any(map(_is_rounded, rows.chunks)):
                return _dates_as_text(rows.type)
    return None


def _column(table: pa.Table, keys: structs.Keys, rows: int) -> pa.Array:
    """A member of a block's rows, which is blank if none of them has it."""
    try:
        return structs.member(table[keys[0]], keys[1:]).combine_chunks()
    except (KeyError, pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return pa.nulls(rows)


def _is_rounded(values: pa.Array) -> bool:
    """Whether any float is so large that it may have been an integer with more digits than it can hold."""
    if pa.types.is_struct(values.type):
        return any(map(_is_rounded, values.flatten()))
    if cells.is_list(values):
        return _is_rounded(values.flatten())
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow takes strings for timestamps if all in a block could be, and would drop their spelling."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _dates_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    """The type of a column in every block. If the blocks differ, it is text, which loses nothing."""
    if len(kinds) == 1 and kinds != {pa.list_(pa.null())}:
        return next(iter(kinds))
    return _TEXTS if any(map(pa.types.is_list, kinds)) else pa.string()


def _as_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A block's column in the type of the whole column, as far as it can take it."""
    # A struct's members are columns of their own.
    if values.null_count == len(values) or pa.types.is_struct(values.type):
        return pa.nulls(len(values), kind)
    if values.type == kind or not cells.is_usable(values):
        return values
    if cells.is_list(values):
        return lists_like(values, cells.text(plain(values.flatten())))
    return cells.text(values)
