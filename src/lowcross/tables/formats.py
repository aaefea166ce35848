"""Tells what a file is from its first bytes or, in a folder or for an output, from its suffix."""

import re
from pathlib import Path

from lowcross.errors import InputError

# Each packing by its suffix: Arrow's name for it, and how its data begins.
PACKINGS = {
    ".gz": ("gzip", rb"\x1f\x8b"),
    ".bz2": ("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".zst": ("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
PACKINGS |= {".gzip": PACKINGS[".gz"], ".zstd": PACKINGS[".zst"]}
PARQUET = (".parquet", ".parq", ".pq")
JSON_LINES = (".jsonl", ".ndjson")
DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}  # Other suffixes of text are written with commas.
DELIMITED = ("", ".csv", ".txt", ".dat", ".data", *DELIMITERS)
UNSUPPORTED = tuple(
    ".json .zip .xz .lz4 .7z .rar .tar .tgz .snappy .br .xlsx .xls .ods .avro .orc .feather .arrow .ipc"
    " .npy .npz .pkl .pickle .h5 .db .sqlite .xml .html .libsvm .svm".split()
)

_UNPACK, _CONVERT = "Unpack it first.", "Save it as Parquet, CSV or JSON Lines."
_FOREIGN = [
    (rb"PK\x03\x04.*(\[Content_Types\]\.xml|xl/|docProps/)", "an Excel workbook (xlsx)", _CONVERT),
    (rb"PK\x03\x04.*opendocument", "an OpenDocument spreadsheet", _CONVERT),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook (xls)", _CONVERT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\xfd7zXZ\0", "packed with xz", _UNPACK),
    (rb"\x04\x22\x4d\x18", "packed with lz4", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY", "packed with Snappy", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb".{257}ustar( {2})?\0", "a tar archive", _UNPACK),
    (rb"PAR1[\0-\x1f]", "a Parquet file inside another packing", _UNPACK),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC[\0-\x08\x0b-\x0c\x0e-\x1f\x80-\xff]|ORC.*\0", "an ORC file", _CONVERT),
    (rb"ARROW1\0|FEA1\0|\xff{4}", "a Feather (Arrow IPC) file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"SQLite format 3\0", "a SQLite database", _CONVERT),
    (rb"(?i:\s*<(\?xml|!doctype|html))", "XML or HTML", _CONVERT),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
]
START_BYTES = 2048


def suffixes(path: Path) -> tuple[str, str | None]:
    """The suffix that names a file's format, and the packing that a further suffix names."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), PACKINGS[last][0]) if last in PACKINGS else (last, None)


def packing(start: bytes) -> str | None:
    """How the file that begins with these bytes is packed, if it is."""
    return next((name for name, magic in PACKINGS.values() if re.match(magic, start)), None)


def refuse_foreign(name: str, start: bytes) -> None:
    """Say what a file is, if its first unpacked bytes show a format that is not read."""
    for magic, what, remedy in _FOREIGN:
        if re.match(magic, start, re.DOTALL):
            raise InputError(f"{name} is {what}, which lowcross does not read. {remedy}")
