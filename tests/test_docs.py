import re
import runpy
import shlex
from pathlib import Path

import pytest
from options_page import page
from pyarrow import csv

from lowcross import synthetic
from lowcross.cli.parser import parse

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def name(path):
    return path.name


@pytest.mark.parametrize("path", [path for path in PAGES if blocks(path, "python")], ids=name)
def test_the_python_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    csv.write_csv(synthetic.click_log(1000), "clicks.csv")
    exec(compile("\n".join(blocks(path, "python")), path.name, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("path", PAGES, ids=name)
def test_the_commands_parse_and_the_links_lead_somewhere(path):
    for block in blocks(path, "sh"):
        for command in re.findall(r"(?m)^(?:torchrun .* -m )?lowcross (.*)", block.replace("\\\n", "")):
            assert parse(shlex.split(command, comments=True))["command"] == command.split()[0]
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text(encoding="utf-8")):
        found = path.parent / target if target else path
        assert found.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", found.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_options_page_is_up_to_date():
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == page()


def test_the_layer_learns_inside_the_example_ranker():
    assert runpy.run_path(ROOT / "examples/ranking_model.py")["main"]() > 0.85
