"""Forges model folders as a stranger could: changes a file, and mends the checksums.

To fuzz for longer than the tests do: python tests/forgery.py MODEL DATA SECONDS
"""

import json
import random
import shutil
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import lowcross
from lowcross.files import digest
from lowcross.model.folder import MANIFEST

VALUES = [-1, 0, 1, 2, 40_000, 10**12, 10**400, 0.5, 1.0, 3e38, 1e300, float("nan"), float("inf"), None, True]
VALUES += ["", "x", "(", "\ud800", "auto", "multi", "time", "numeric", [], [[]], [1], ["x"], {}, {"x": 1}]
FILES = [f"{name}.json" for name in ("settings", "encoder", "labels", "pipeline", "training")]
FILES += [f"{name}.safetensors" for name in ("encoder", "weights", "seen")]


def sign(folder):
    """Mend the checksums."""
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["sha256"] = {name: digest(folder / name) for name in manifest["sha256"]}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def _forge_json(path, chance):
    content = node = json.loads(path.read_bytes())
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = "columns" if "columns" in keys and chance.random() < 0.7 else chance.choice(keys)
        if not (isinstance(node[key], dict | list) and node[key]) or chance.random() < 0.1:
            break
        node = node[key]
    way = chance.random()
    if way < 0.1:
        del node[key]
    elif way < 0.2 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = node[chance.choice(keys)] if way < 0.35 else chance.choice(VALUES)
    path.write_text(json.dumps(content))
    return f"{key}, {way:.2f}: {str(node)[:300]!a}"


def _forge_arrays(path, chance):
    arrays = load_file(path)
    name = chance.choice(
        [n for n in sorted(arrays) if "counters" in n or chance.random() < 0.5] or [min(arrays)]
    )
    array, way = arrays[name].copy(), chance.randrange(8)
    with np.errstate(all="ignore"):
        if way < 3 and array.size:
            value = np.array(chance.choice([-1, 0, 1, 200, -(2**31), 2**31 - 1, 2**62, 3e38, 1e300, np.nan]))
            array.flat[chance.randrange(array.size) if way else slice(None)] = value.astype(array.dtype)
        elif way < 5:
            array = array.astype(chance.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"]))
        else:
            array = np.atleast_1d(array)
            array = chance.choice([array[1:], array[:0], array[::-1], array[None], array.T, array.ravel()])
    save_file(arrays | {name: np.ascontiguousarray(array)}, path)
    return f"{name}, {way}: {array.dtype}{array.shape} {array.ravel()[:8]}"


def forge(folder, seed):
    """Change one thing, and say what."""
    chance = random.Random(seed)
    name = chance.choice([*FILES, *["encoder.json", "encoder.safetensors"] * 3])
    change = (_forge_json if name.endswith(".json") else _forge_arrays)(folder / name, chance)
    sign(folder)
    return f"{name}: {change}"


def is_refused(folder, data):
    """Whether the folder gives an `InputError`. Otherwise it must give probabilities."""
    try:
        model = lowcross.load(folder)
        scores = model.predict(data)
    except lowcross.InputError as error:
        assert str(error).endswith((".", "?"))
        return True
    assert ((scores >= 0) & (scores <= 1)).all() and repr(model)
    return False


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    refused, slowest = 0, 0.0
    for seed in count():
        with tempfile.TemporaryDirectory() as scratch:
            forged = shutil.copytree(sys.argv[1], Path(scratch) / "model")
            change, started = forge(forged, seed), time.process_time()
            try:
                refused += is_refused(forged, sys.argv[2])
            except Exception as error:
                print(f"seed {seed}: {error!r:.150} after {change}", flush=True)
        slowest = max(slowest, time.process_time() - started)
        if time.process_time() > float(sys.argv[3]):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            sys.exit(
                f"{seed + 1} forgeries, {refused} refused; the slowest took {slowest:.2f} s; peak {peak} MB"
            )
