import re
import runpy
from pathlib import Path

import pytest
from options_page import page

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text(encoding="utf-8")):
        found = path.parent / target if target else path
        assert found.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", found.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_options_page_is_up_to_date():
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == page()


def test_the_layer_learns_inside_the_example_ranker():
    assert runpy.run_path(str(ROOT / "examples/ranking_model.py"))["main"]() > 0.85
