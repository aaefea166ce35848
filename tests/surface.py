"""Lists what a user's program can depend on: Python names, flags, JSON keys and routes, one to a line."""

import inspect
import io
import json
import re
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi.testclient import TestClient
from support import QUICK_FLAGS, news, records, rich_clicks

import lowcross
import lowcross.sklearn
from lowcross.cli import main
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

TRAINING = f"log.csv --label click {' '.join(QUICK_FLAGS)} --group colour"
COMMANDS = [
    f"train {TRAINING} --out model",
    f"plan {TRAINING}",
    f"compare {TRAINING} --models lr,lowrank --seeds 1",
    f"tune {TRAINING} --minutes 0.001 --out tuned",
    "predict model log.csv --out scores.csv",
    "evaluate model log.csv --by colour --baseline tuned",
    "explain model log.csv",
    "explain model",
    "export model --out model.onnx",
]
RANKER = (
    f"{' '.join(QUICK_FLAGS)} --label click,like,seconds --given like=click --blend click=1,like=5"
    " --time time --user user_id --item item_id --join users.csv --join items.csv"
    " --position position --group request_id"
)
RANKER_COMMANDS = [
    f"train old.csv {RANKER} --out ranker",
    "train new.csv --init ranker --out successor",
    "predict ranker new.csv --replay --out scores.csv",
    "evaluate successor newest.csv --baseline ranker --require not-worse",
    "swap successor ranker",
    "observe ranker newest.csv",
]


def _arguments(name, function):
    """A positional argument must keep its place, and an optional one its default."""
    yield f"python {name}"
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if argument.kind == argument.POSITIONAL_OR_KEYWORD else ""
        default = "" if argument.default is argument.empty else f" = {argument.default!r}"
        if argument.kind != argument.VAR_KEYWORD:
            yield f"python {name}({argument.name}{position}{default})"


def _python_names():
    for module in (lowcross, lowcross.nn, lowcross.sklearn):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"python {path}"
            if inspect.isfunction(item):
                yield from _arguments(path, item)
            elif inspect.isclass(item) and issubclass(item, Exception):
                yield from (f"python {path} is a {base.__name__}" for base in item.__mro__[1:-2])
            elif inspect.isclass(item):
                yield from _members(path, item)


def _members(path, owner):
    for name in vars(owner):
        member = getattr(owner, name)
        # Users get a Model from `train` or `load`, and never call its constructor.
        if not name.startswith("_") or (name == "__init__" and owner is not lowcross.Model):
            yield from _arguments(f"{path}.{name}", member) if callable(member) else [f"python {path}.{name}"]


def _printed(command):
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        assert main(command.split()) == 0 or "--require" in command, command
    return out.getvalue()


def _flags():
    for command in re.findall(r"(?m)^    (\w+) ", _printed("--help")):
        described = re.findall(r"(?m)^  (-.*?)(?:  |$)", _printed(f"{command} --help"))
        yield from (f"flag {command} {flag}" for flag in re.findall(r"--[\w-]+", " ".join(described)))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key != "overrides":  # its keys depend on the validation rows
                yield from _keys(f"{path}.{key}", item)


def _routes(row):
    bodies = {"/predict": {"rows": [row]}, "/rank": {"context": row, "candidates": [{"price": 1}]}}
    with TestClient(create_app(Watcher(Path("model")))) as client:
        for route, body in bodies.items():
            for sent in (body, {}):
                answer = client.post(route, json=sent)
                yield from _keys(f"route POST {route} {answer.status_code} ", answer.json())
        yield from _keys("route GET /health ", client.get("/health").json())
        for route in ("/docs", "/openapi.json", "/metrics"):
            yield f"route GET {route} {client.get(route).status_code}"
        yield from _metrics(client)


def _ranker():
    """What side tables, live features, several labels and retraining add."""
    events, tables = news(400, outcomes=True)
    parts = {"old": events[:1000], "new": events[1000:1600], "newest": events[1600:]}
    for name, frame in (parts | dict(zip(("users", "items"), tables, strict=True))).items():
        frame.to_csv(f"{name}.csv", index=False)
    for command in RANKER_COMMANDS:
        yield from _keys(f"json {command.split()[0]} ", json.loads(_printed(f"{command} --json")))
    rows = records(events[-2:])
    bodies = {"/predict": {"rows": rows}, "/rank": {"candidates": rows}, "/events": {"rows": rows}}
    with TestClient(create_app(Watcher(Path("ranker")), "token")) as client:
        for route, body in bodies.items():
            answer = client.post(route, json=body | {"reasons": 1}, headers={"Authorization": "Bearer token"})
            yield from _keys(f"route POST {route} {answer.status_code} ", answer.json())
        yield from _keys("route GET /health ", client.get("/health").json())
        yield from _metrics(client)


def _metrics(client):
    return [
        f"metric {name}" for name in re.findall(r"(?m)^# TYPE (lowcross_\w+) ", client.get("/metrics").text)
    ]


def public_surface():
    lines = {*_python_names(), *_flags()}
    frame = rich_clicks(800)
    with TemporaryDirectory() as folder, chdir(folder):
        frame.to_csv("log.csv", index=False)
        for command in COMMANDS:
            lines.update(_keys(f"json {command.split()[0]} ", json.loads(_printed(f"{command} --json"))))
        lines.update(_routes(json.loads(frame[:1].to_json(orient="records"))[0]))
        lines.update(_ranker())
    return lines
