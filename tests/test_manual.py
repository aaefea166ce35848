"""Runs what the manual shows, and finds the names that it gives. Nothing here uses an internal name."""

import inspect
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress
from functools import reduce
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import lowcross
from lowcross.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])]
NEWS = "lowcross-demo/news"
# These sections speak of the demo's news feed, though they show no `cd`.
NEWS_SECTIONS = ("Several labels, and position", "The server")
# These are added to a command that the manual shows. Of a flag that is given twice, the last value counts.
TRAINING = "--epochs 2 --tower 16 --embedding-size 4 --device cpu --precision fp32 --threads 1"
QUICK = {"train": TRAINING, "compare": f"{TRAINING} --seeds 1", "tune": f"{TRAINING} --minutes 0.001"}
ADDRESS = "localhost:8000"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Each code block of a page, as its section's heading, its language and its text."""
    section = ""
    for heading, language, code in re.findall(r"(?ms)^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text_of(page)):
        section = heading or section
        if not heading:
            yield section, language, code


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", re.sub(r"(?ms)^```.*?^```", "", text))


def table(page, heading):
    """The rows of the table whose first column has this heading, as lists of cells."""
    tables = re.findall(rf"(?m)^\| {heading} \|.*\n\| ---.*\n((?:\|.*\n)+)", text_of(page))
    assert tables, f"{page} has no table of {heading}"
    return [
        [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in "".join(tables).splitlines()
    ]


def listed(page, heading):
    """The names in the first column of a table."""
    return {name for row in table(page, heading) for name in code_spans(row[0])}


def assert_named_and_present(page, names, present):
    """The prose of a page gives these names, and the product has them."""
    names = set(names.split())
    assert names <= set(re.findall(r"[\w-]+", " ".join(code_spans(text_of(page))))), "the manual has changed"
    assert names <= set(present)


def key_paths(value, path=""):
    """The place of every key in some JSON, such as `.ranking.index`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if isinstance(value, dict):
        return {
            found
            for key, item in value.items()
            for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))
        }
    return set()


def printed(command, status=0):
    """What `lowcross COMMAND` prints, when it runs in this process with quick settings."""
    words = shlex.split(command)
    with redirect_stdout(io.StringIO()) as output:
        assert main([*words, *QUICK.get(words[0], "").split()]) == status, command
    return output.getvalue()


def result(command, status=0):
    return json.loads(printed(f"{command} --json", status))


@contextmanager
def server(command):
    """The address of `lowcross serve ...`, which runs in a process of its own on a free port."""
    words = [sys.executable, "-m", "lowcross", *shlex.split(command), "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "LOWCROSS_TOKEN"}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while not (address := re.search(r"127\.0\.0\.1:\d+", said)):
                line = process.stderr.readline()
                assert line, f"the server ended after saying: {said}"
                said += line
            yield address[0]
        finally:
            process.kill()


def client_of(address):
    return httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the pages name, cut from those of `lowcross demo`, and the models that they assume."""
    with chdir(folder := tmp_path_factory.mktemp("manual")):
        printed("demo")
        ads = pd.read_csv("lowcross-demo/clicks.csv")
        names = ["clicks.csv", "more-clicks.csv", "yesterday.parquet", "this-morning.parquet"]
        names += ["new.csv", "new-clicks.csv", "logs/1.parquet", "logs/2.parquet"]
        Path("logs").mkdir()
        for number, name in enumerate(names):
            rows = ads[1000 * number :][: 60 if name.startswith("new") else 1000]  # Reasons take long.
            rows = rows.rename(columns={"shown_at": "ts"}) if name.startswith("logs/") else rows
            (rows.to_csv if name.endswith(".csv") else rows.to_parquet)(name, index=False)
        printed("train clicks.csv --label click --out model")
        for name in ("purchases.csv", "new-purchases.csv"):
            path = Path("lowcross-demo/shop", name)
            pd.read_csv(path).query("user_id < 60").to_csv(path, index=False)
        with chdir(NEWS):
            for name in ("events.csv", "new-events.csv", "outcomes.csv"):
                pd.read_csv(name).query("user_id < 20").to_csv(name, index=False)
            live = "--time time --user user_id --item item_id --join users.csv --join items.csv"
            printed(f"train events.csv --label click {live} --out model")
            labels = "--label click,like,seconds --blend click=1,like=5 --position position"
            printed(f"train outcomes.csv {labels} {live} --out ranker")
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    """The test runs in a copy of the files."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    return Path.cwd()


class Shell(ExitStack):
    """Runs the commands of a page. A server that one of them starts lasts until the page ends."""

    address = None

    def run(self, block):
        """What each command of a block printed, and each CSV file that it wrote."""
        outputs = []
        for line in block.replace("\\\n", "").splitlines():
            for command in line.split(" && "):
                # The tests of distributed training start the several processes. Here one does the work.
                program, *words = shlex.split(re.sub(r"^torchrun .* -m ", "", command), comments=True)
                outputs += {"cd": self.cd, "curl": self.curl, "lowcross": self.lowcross}[program](words)
        return outputs

    def cd(self, words):
        os.chdir(*words)
        return []

    def curl(self, words):
        if not shutil.which("curl"):
            pytest.skip("needs curl")
        assert self.address and sum(word.startswith(ADDRESS) for word in words) == 1
        words = [word.replace(ADDRESS, self.address) for word in words]
        flags = ["--silent", "--noproxy", "*", "--write-out", "\n%{http_code}"]
        answer, status = subprocess.check_output(["curl", *flags, *words], text=True, timeout=120).rsplit(
            "\n", 1
        )
        assert status == "200", answer
        return [answer]

    def lowcross(self, words):
        if words[0] == "serve":
            self.address = self.enter_context(server(shlex.join(words)))
            with client_of(self.address) as client:
                return [client.get("/health").raise_for_status().text]
        out = Path(words[words.index("--out") + 1]) if "--out" in words else None
        if words[0] == "train" and "--overwrite" not in words and out.exists():
            shutil.rmtree(out)  # The examples of a page may each train a first model under the same name.
        outputs = [printed(shlex.join(words))]
        for flag in {"--out", "--report"}.intersection(words):
            assert Path(words[words.index(flag) + 1]).exists()
        return [*outputs, out.read_text(encoding="utf-8")] if out and out.suffix == ".csv" else outputs


def headings(output):
    """The words of each line that heads a table or a CSV file."""
    first_lines = [paragraph.split("\n")[0].strip() for paragraph in output.split("\n\n")]
    return [line.split() for line in first_lines if "  " in line or re.fullmatch(r"\w+(,\w+)+", line)]


def shows_commands(block):
    return bool(re.search(r"(?m)^(lowcross|curl|torchrun) ", block))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "sh" and shows_commands(code) for _, kind, code in blocks(page))],
)
def test_the_commands_run_in_order_and_give_what_the_page_shows(page, folder):
    outputs, last_section = [], None
    with Shell() as shell:
        for section, language, code in blocks(page):
            if language == "sh" and shows_commands(code):
                if section != last_section:
                    os.chdir(folder / NEWS if section in NEWS_SECTIONS else folder)
                outputs, last_section = shell.run(code), section
            elif language == "json":
                assert key_paths(json.loads(code)) <= key_paths(json.loads(outputs[-1]))
            elif language == "text" and headings(code):
                assert headings(code)[0] in [line.split() for line in "\n".join(outputs).splitlines()]
    assert outputs


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)])
def test_the_python_runs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(files / "clicks.csv", tmp_path)
    code = "\n".join(code for _, language, code in blocks(page) if language == "python")
    exec(compile(code, page, "exec"), {"__name__": "page"})


def help_of(command):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main([*command.split(), "--help"])
    return output.getvalue()


def test_every_command_and_flag_in_the_prose_exists():
    flags_of = {
        command: set(re.findall(r"--[\w-]+", help_of(command)))
        for command in re.findall(r"(?m)^    (\w+)\s", help_of(""))
    }
    of_torchrun = {"--nnodes", "--node-rank", "--master-addr", "--max-restarts"}
    known = set.union(*flags_of.values(), of_torchrun, {"--no-"})
    for span in (span for page in PAGES for span in code_spans(text_of(page))):
        flags = set(re.findall(r"(?<!-)--\w[\w-]*", span))
        if command := re.search(r"\blowcross ([a-z]+)", span):
            assert flags <= flags_of[command[1]], span
        elif not re.match(r"benchmarks/|make ", span):
            assert flags <= flags_of.get(span.split()[0], known), span
    for command, flags in {
        "predict": "--blend --join --label --device",
        "evaluate": "--group --label --join --negative-rate --report",
        "explain": "--label",
        "compare": "--models --focus --report",
        "tune": "--focus --resume",
        "observe": "--negative-rate",
        "export": "--blend",
        "serve": "--blend --join --host --token --events",
    }.items():
        assert set(flags.split()) <= flags_of[command], command


def test_every_python_name_in_the_prose_exists(files):
    model = lowcross.load(files / "model")
    owners = {"lowcross": lowcross, "Model": model, "model": model, "CrossNet": lowcross.nn.CrossNet}
    spans = {span for page in PAGES for span in code_spans(text_of(page))}
    names = {name[0] for span in spans if (name := re.match(rf"({'|'.join(owners)})(\.\w+)+", span))}
    names = {name for name in names if not re.match(r"model\.(previous|onnx\.|onnx$|events)", name)}  # files
    assert {"lowcross.InputError", "Model.outputs", "model.settings"} <= names
    for owner, *attributes in (name.split(".") for name in names):
        assert reduce(getattr, attributes, owners[owner]) is not None
    layer = lowcross.nn.CrossNet
    assert listed("docs/layer.md", "argument") == set(inspect.signature(layer).parameters)
    assert_named_and_present("docs/layer.md", "reset_parameters compress", dir(layer))


def test_every_option_is_a_keyword_a_config_key_and_a_setting_of_the_model(folder):
    rows = table("docs/options.md", "flag")
    defaults = {re.match(r"`--([\w-]+)", flag)[1].replace("-", "_"): default for flag, default, _ in rows}
    assert set(defaults) <= set(lowcross.load("model").settings)
    options = {
        name: {"on": True, "off": False}.get(value, value) for name, value in defaults.items() if value
    }
    Path("all.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items()))
    plain = lowcross.plan("clicks.csv", label="click")["settings"]
    assert lowcross.plan("clicks.csv", label="click", **options)["settings"] == plain
    assert lowcross.plan("clicks.csv", label="click", config="all.toml")["settings"] == plain


def test_the_config_of_the_manual_is_read(folder):
    (config,) = (code for _, language, code in blocks("docs/formats.md") if language == "toml")
    Path("config.toml").write_text(config)
    rows = pd.read_csv("clicks.csv").rename(columns={"age": "C1", "position": "zip"})
    plan = lowcross.plan(rows, config="config.toml")
    roles = {column["name"]: column["role"] for column in plan["columns"]}
    assert roles["C1"] == roles["zip"] == "categorical" and not plan["settings"]["counters"]


def test_the_json_of_train_and_evaluate_has_the_keys_of_the_manual(folder):
    trained = result("train clicks.csv --label click --out another")
    assert_named_and_present("docs/training.md", "findings", trained)
    retrained = result("train yesterday.parquet --init model --out candidate")
    assert_named_and_present("docs/daily.md", "previous", retrained)
    measured = result("evaluate candidate new.csv --group user_id --by device --baseline model")
    assert listed("docs/evaluation.md", "JSON key") <= set(measured)
    assert measured["verdict"] in listed("docs/daily.md", "`verdict`")
    checks = {finding["check"] for finding in result("evaluate model clicks.csv")["findings"]}
    assert "seen-rows" in checks and checks <= listed("docs/training.md", "check")


def test_the_python_functions_match_their_commands(folder):
    model, quick = lowcross.load("model"), {"label": "click", "epochs": 2, "device": "cpu"}
    for command, returned in {
        "plan clicks.csv --label click": lowcross.plan("clicks.csv", label="click"),
        "compare clicks.csv --label click --models lr": lowcross.compare(
            "clicks.csv", models="lr", seeds=1, **quick
        ),
        "evaluate model new.csv": model.evaluate("new.csv"),
        "explain model": model.explain(),
        "export model --out command.onnx": model.export("python.onnx"),
    }.items():
        assert isinstance(returned, dict) and set(returned) == set(result(command)), command
    tuned = lowcross.tune("clicks.csv", out="tuned", minutes=0.001, **quick)
    assert np.array_equal(tuned.predict("new.csv"), lowcross.load("tuned").predict("new.csv"))
    assert_named_and_present("docs/explain.md", "base", model.contributions(pd.read_csv("new.csv")[:1]))


def test_a_mistake_and_a_gate_that_is_not_met_have_their_exit_statuses(folder):
    assert printed("train clicks.csv --label clik --out other", status=2) == ""
    with pytest.raises(lowcross.InputError, match="clik"):
        lowcross.train("clicks.csv", label="clik")
    assert (
        result("evaluate model new.csv --baseline model --require better", status=1)["verdict"] == "unclear"
    )


def test_a_model_folder_holds_the_files_of_the_manual(files):
    names = {re.sub(r"\d+", "N", path.name) for path in (files / NEWS / "ranker").iterdir()}
    assert names == {
        name
        for name in listed("docs/formats.md", "file")
        if not name.startswith(("content", "text", "trials"))
    }


def test_several_labels_give_the_outputs_and_metrics_of_the_manual(folder):
    os.chdir(NEWS)
    names, model = listed("docs/labels.md", "output"), lowcross.load("ranker")
    printed("predict ranker new-events.csv --out scores.csv")
    printed("export ranker --out ranker.onnx")
    session, outputs = onnxruntime.InferenceSession("ranker.onnx"), model.outputs("new-events.csv")
    assert (
        names
        == set(pd.read_csv("scores.csv"))
        == set(outputs)
        == {item.name for item in session.get_outputs()}
    )
    (scores,) = session.run(["score"], model.onnx_inputs("new-events.csv"))
    np.testing.assert_allclose(scores, outputs["score"], atol=1e-4)
    assert np.array_equal(model.predict("new-events.csv"), outputs["probability"])
    other = lowcross.load("ranker", blend="like=1", join=[pd.read_csv("items.csv")]).outputs("new-events.csv")
    np.testing.assert_allclose(other["score"], outputs["probability_like"], atol=1e-6)

    pd.read_csv("outcomes.csv")[-100:].to_csv("newest.csv", index=False)
    for metrics in (model.report["test"], result("evaluate ranker newest.csv")):
        assert_named_and_present("docs/labels.md", "labels with_position", metrics)
        assert_named_and_present("docs/labels.md", "mse rmse r2 calibration", metrics["labels"]["seconds"])


def test_the_server_has_the_routes_and_the_keys_of_the_manual(folder):
    os.chdir(NEWS)
    row, outputs = {"user_id": 7, "item_id": 270}, listed("docs/labels.md", "output")
    bodies = {
        "/rank": {"context": {"user_id": 7}, "candidates": [{"item_id": 270}, {"item_id": 275}], "top_k": 1},
        "/predict": {"rows": [row], "reasons": 3, "label": "score"},
        "/recommend": {"context": {"user_id": 7}, "top_k": 20},
        "/events": {"id": "batch-1", "rows": [row | {"click": 1}]},
        "/items": {"rows": [{"item_id": 900, "topic": "sport"}]},
        "/users": {"rows": [{"user_id": 900, "age": 30}]},
    }
    answers = {}
    with server("serve ranker --token secret") as address, client_of(address) as client:
        assert client.post("/events", json=bodies["/events"]).status_code == 401
        refused = client.post(
            "/rank", json={"context": {"user_id": 7}, "candidates": [{"item_id": 1}, {}, 3]}
        )
        assert refused.is_client_error and "candidates[2]" in refused.text
        client.headers["Authorization"] = "Bearer secret"
        for routes, _, gives in table("docs/deploy.md", "route"):
            for route in re.findall(r"/[\w.]+", routes):
                method = "POST" if "POST" in routes else "GET"
                answers[route] = client.request(method, route, json=bodies.get(route)).raise_for_status()
                assert all(key in answers[route].json() for key in code_spans(gives))
    (best,), predicted, taken = (
        answers["/rank"].json()["ranking"],
        answers["/predict"].json(),
        answers["/events"].json(),
    )
    assert outputs == set(predicted["outputs"]) == set(best) - {"index"}
    assert predicted["reasons_for"] == "score" and len(predicted["reasons"][0]) == 3
    assert taken["rows"] == 1 and set(taken["missing"]) == {"like", "seconds"}
    assert answers["/health"].json()["model"] == predicted["model"]
    assert all(word in answers["/metrics"].text for word in ("newest_event_age", "unknown_ids", "drift"))
    assert all("item_id" in answers[route].text for route in ("/docs", "/openapi.json"))
    assert Path("ranker.events.sqlite").exists()
