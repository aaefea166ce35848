"""What a notebook's user meets: typed keywords, a progress bar, displays, and messages in Python's terms."""

import inspect
import json
import pickle
import re
from pathlib import Path

import nbformat
import pytest
from keywords_file import module
from nbclient import NotebookClient
from support import clicks, python, quick

import lowcross
from lowcross.errors import in_keywords

ROOT = Path(__file__).parents[1]


def test_the_example_notebook_runs_with_a_bar_and_displays(tmp_path):
    notebook = nbformat.read(ROOT / "examples/first_model.ipynb", 4)
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell("from lowcross import progress; progress.REDRAW_SECONDS = 0")
    )
    client, drawn = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}), []
    update = client._update_display_id
    client._update_display_id = lambda name, message: (
        drawn.append(message["content"]["data"]) or update(name, message)
    )
    client.execute()
    plan, model, history, metrics, reasons = (
        cell.outputs[-1].data["text/html"] for cell in notebook.cells if cell.get("outputs")
    )
    assert any(
        re.search(r"<progress value.*Epoch 2.*validation log loss", shown["text/html"]) for shown in drawn
    )
    assert "categorical" in plan and "ad × city" in model and history.count("<svg") == 2
    assert (
        "Cairo" in metrics and "browser" in reasons and "<html" not in model and drawn[-1]["text/html"] == ""
    )


def test_the_keywords_are_up_to_date_and_in_the_signature():
    assert (ROOT / "src/lowcross/schema/keywords.py").read_text(encoding="utf-8") == module()
    assert {"label", "join", "cross_layers"} <= inspect.signature(lowcross.train).parameters.keys()


def test_a_type_checker_flags_a_misspelt_or_mistyped_keyword(tmp_path):
    calls = [
        'label=["a", "b"], tower=[8], rank="full", blend={"a": 1}',
        "epoch=3",
        'epochs="3"',
        'model="dcn"',
    ]
    (tmp_path / "use.py").write_text(
        "import lowcross\n" + "".join(f"lowcross.train('log', {own})\n" for own in calls)
    )
    script = (
        "from mypy import api; print(api.run(['use.py', '--no-site-packages', '--follow-imports=silent'])[0])"
    )
    found = python("-c", script, cwd=tmp_path, env={"MYPYPATH": str(ROOT / "src")})
    assert re.findall(r"use.py:(\d): error", found) == ["3", "4", "5"]


def test_errors_and_warnings_name_keywords(caplog):
    with pytest.raises(
        lowcross.InputError, match=r"^`learning_rate` takes auto or a number above 0, not '--x'"
    ):
        quick(clicks(), learning_rate="--x")
    quick(clicks().assign(paid=lambda rows: rows["click"]))
    assert "`trust`" in caplog.text and "--" not in caplog.text


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Try --learning-rate 1e-05, or --no-counters.", "Try learning_rate=1e-05, or counters=False."),
        ("Pass --overwrite or --period 1h.", "Pass overwrite=True or period='1h'."),
        ("Use --device cpu, --split 2024-01-05.", "Use device='cpu', split='2024-01-05'."),
        ('/data/--run/x has "it\'s --top"', '/data/--run/x has "it\'s --top"'),
        ("The model's --init isn't '--label'.", "The model's `init` isn't '--label'."),
    ],
)
def test_flags_become_keywords(written, read):
    assert in_keywords(written) == read


def test_results_are_dicts_still(model):
    history = model.history
    assert list(history) == ["epoch", "train_loss", "valid_logloss", "valid_auc"] and history["epoch"] == [
        1,
        2,
        3,
        4,
    ]
    assert min(history["valid_logloss"]) == pytest.approx(model.report["valid"]["logloss"], abs=1e-5)
    assert json.loads(json.dumps(history)) == history and type(pickle.loads(pickle.dumps(history))) is dict


def test_a_list_serves_wherever_a_flag_takes_several_names():
    frame = clicks().assign(a=1.5, b=lambda rows: rows["price"] > 0)
    typed = quick(frame, label="click,b", drop="a,colour", tower="8,4", split="8:2", blend="click=1,b=2")
    listed = quick(
        frame,
        label=frame.columns[[3, 5]],
        drop=["a", "colour"],
        tower=[8, 4],
        split=[8, 2],
        blend={"click": 1, "b": 2},
    )
    assert (typed.outputs(frame)["score"] == listed.outputs(frame)["score"]).all()
