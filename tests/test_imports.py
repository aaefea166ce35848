"""Holds the source to the map in CONTRIBUTING.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/lowcross"


def allowed_imports():
    """For each part of the map, the other parts that it may import, and `torch` if it may import that."""
    rows = re.findall(r"(?m)^\| (`.*?) \| .*? \| (.*?) \|$", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    shared = re.findall(r"`(\w+)", rows[0][0])
    return {
        name: {name, *shared, *re.findall(r"`(\w+)", allowed)}
        for names, allowed in rows
        for name in re.findall(r"`(\w+)", names)
    }


def violations(part, code):
    """The imports in some code of a part that the map forbids, wherever and however they are written."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {
                f"{'lowcross.(relative)' if node.level else node.module}.{alias.name}" for alias in node.names
            }
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names.add(ast.unparse(node.args[0]).strip("'"))
    parts = {f"{name}.api".split(".")[1] for name in names if name.split(".")[0] == "lowcross"}
    parts |= {"torch" for name in names if "torch" in name.split(".")}
    return parts - allowed_imports()[part] - {"__version__"}


def test_every_file_keeps_to_the_map():
    files = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE or not path.name.startswith("__")]
    found = {
        path: violations(path.relative_to(SOURCE).parts[0].removesuffix(".py"), path.read_text("utf-8"))
        for path in files
    }
    assert files and {path: parts for path, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    "code",
    [
        "import torch",
        "from safetensors.torch import load_file",
        "from lowcross.nn.cross import CrossNet",
        "from lowcross import training",
        "import lowcross",
        "import lowcross.training.loop",
        "from ..training import loop",
        "def late():\n    from lowcross.api.model import load",
        "import_module('lowcross.kernels.cpu')",
    ],
)
def test_a_wrong_import_is_caught(code):
    assert violations("scoring", code)
