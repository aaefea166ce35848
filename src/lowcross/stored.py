"""Reads the files of a stored folder into plain values, which `migrations` can bring up to date."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

FORMAT = 3
METADATA = "__metadata__"  # among the arrays of a safetensors file, as in the file itself

# Each file by its name: the value in a JSON file, the arrays in a safetensors file, or else bytes.
Files = dict[str, Any]


def read_files(folder: Path, names: Iterable[str]) -> Files:
    """The named files of a folder."""
    return {name: _content(folder / name) for name in names}


def _content(path: Path) -> Any:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix != ".safetensors":
        return path.read_bytes()
    with safe_open(path, "np") as file:
        metadata = {METADATA: file.metadata()} if file.metadata() else {}
        return {name: file.get_tensor(name) for name in file.keys()} | metadata  # noqa: SIM118


def write_json(path: Path, content: Any) -> None:
    """Write a value as a JSON file."""
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
