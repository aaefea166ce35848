"""What the benchmarks share: their arguments, running the command, alternating contenders, and tables."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import torch

LOWCROSS = [sys.executable, "-m", "lowcross"]
TOKEN = "benchmark"  # of the servers that `served` starts


def arguments(description, **defaults):
    """`--device`, and a flag for each default. A default of `Path` makes a required folder."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in ({"device": "cpu"} | defaults).items():
        if default is Path:
            parser.add_argument(name, type=Path)
        elif isinstance(default, list):
            parser.add_argument(f"--{name}", type=type(default[0]), nargs="+", default=default)
        else:
            parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    print(f"\n## {description.splitlines()[0]}\n\n{hardware(options.device)}\n", flush=True)
    return options


def hardware(device):
    info = (
        Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else f"model name: {platform.machine()}"
    )
    name = next(line for line in info.splitlines() if "model name" in line).split(": ")[1]
    cpu = f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu if device == 'cpu' else torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"


def seconds(work, device="cpu", least=0.0):
    """The time of one call, as a mean over as many calls as fill `least` seconds."""
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < least:
        work()
        calls += 1
        if device != "cpu":
            torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / calls


def ceiling(device, dtype=torch.float32):
    """Operations a second in the best of several large matrix products."""
    size = 2048 if device == "cpu" else 8192
    square = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: square @ square, device) for _ in range(8))


def alternate(contenders, rounds):
    """Each contender's results, taken in turns so that all meet the same moods of the machine."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def spread(values, form=",.0f"):
    """The median, then the lowest and highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def mean(values, form=".4f"):
    """The mean and the standard deviation."""
    deviation = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{deviation}"


def ratio(over, under):
    return f"{statistics.median(over) / statistics.median(under):.2f}×"


def heading(*names):
    """Start a Markdown table."""
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def output(*command, **environment):
    """What a command prints. Its complaints are shown only if it fails."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def resident(pid):
    """A process's peak resident bytes so far, and its present ones without file-backed pages. Linux only."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return [1024 * int(status.get(key, "0").split()[0]) for key in ("VmHWM", "RssAnon")]


def lowcross(*words, **environment):
    """Run the command in a new process. Returns its JSON, with its `wall` seconds and memory peaks."""
    started, peaks = time.perf_counter(), [0, 0]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            [*LOWCROSS, *map(str, words), "--json"], stdout=out, stderr=err, env=os.environ | environment
        )
        while process.poll() is None:
            peaks = list(map(max, peaks, resident(process.pid)))
            time.sleep(0.02)
        wall = time.perf_counter() - started
        out.seek(0), err.seek(0)
        if process.returncode:
            sys.exit(err.read())
        return json.load(out) | {"wall": wall, "resident": peaks[0], "anonymous": peaks[1]}


@contextmanager
def served(*words, **environment):
    """Run `lowcross serve` on a free port. Yields the process and the port."""
    command = [*LOWCROSS, "serve", *map(str, words), "--port", "0", "--token", TOKEN]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            told = ""
            while not (found := re.search(r"127\.0\.0\.1:(\d+) ", told)):
                told += server.stderr.readline() or sys.exit(told)
            yield server, int(found[1])
        finally:
            server.terminate()


class Client(HTTPConnection):
    """One connection to such a server."""

    def __init__(self, port):
        super().__init__("127.0.0.1", port, timeout=60)

    def call(self, route, content=None):
        """The answer to a call that must succeed. The content may be JSON already."""
        body = content if isinstance(content, bytes | None) else json.dumps(content, default=str)
        self.request("GET" if body is None else "POST", route, body, {"Authorization": f"Bearer {TOKEN}"})
        response = self.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)


def timed_logs(folder, only=("",)):
    """Each log that is split by time: its name, its three files, its label and joins, and its live keys."""
    sides = {"kuairand": ("users", "videos"), "ml100k": ("users", "items"), "mind": ("users", "items")}
    for name, options, item in (
        ("ebnerd", {"label": "click", "group": "impression_id"}, "article_id"),
        ("kuairand", {"label": "is_click", "drop": "long_view,is_like,watch_seconds"}, "video_id"),
        ("ml100k", {"label": "liked", "drop": "rating"}, "item_id"),
        ("mind", {"label": "click", "group": "impression_id"}, "item_id"),
    ):
        if name in only or not any(only):
            files = [folder / name / f"{part}.parquet" for part in ("train", "valid", "test")]
            join = [folder / name / f"{table}.parquet" for table in sides.get(name, ())]
            yield (
                name,
                files,
                options | {"time": "time", "join": join or None},
                {"user": "user_id", "item": item},
            )


def data_sets(folder, only=("",)):
    """The sets in a folder: each is a folder with train, valid and test.csv.gz and the column `label`."""
    places = sorted(path.parent for path in folder.glob("*/test.csv.gz"))
    return [place for place in places if place.name in only or not any(only)]


def parts(place):
    """A set's train, valid and test files."""
    return [place / f"{part}.csv.gz" for part in ("train", "valid", "test")]


def in_scratch(main):
    """Call `main` with a folder that is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="lowcross-benchmark-") as scratch:
        main(Path(scratch))
