"""Reads and writes the model folder, which docs/formats.md describes."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lowcross import __version__
from lowcross.arrays import save_arrays
from lowcross.errors import InputError
from lowcross.features import background, seen, storage
from lowcross.files import digest, located, new_folder, recover
from lowcross.live import memory
from lowcross.model.provenance import Provenance, identity
from lowcross.model.scorer import Backend, Scorer
from lowcross.pipeline.side_tables import SideTable
from lowcross.schema.config import parse_options, to_toml
from lowcross.schema.settings import ResolvedSettings
from lowcross.scoring.inputs import Inputs
from lowcross.tables.records import RecordChunk

FORMAT = 2
MANIFEST, SETTINGS = "manifest.json", "settings.json"
WEIGHTS, HISTORY = "weights.safetensors", "training.json"
FILES = (SETTINGS, *storage.FILES, WEIGHTS, HISTORY)
CONFIG, REPORT = "config.toml", "report.html"  # for people: loading reads neither
_OPTIONAL = r"(background|live|seen)\.safetensors|side-\d+\.arrow"  # the files that only some models have
TRIALS = "trials.json"  # from `tune`


def holds_model(folder: Path) -> bool:
    """Whether this is a model folder, whole or damaged."""
    return (folder / storage.ARRAYS).exists() or all(
        (folder / name).exists() for name in (MANIFEST, SETTINGS)
    )


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a place where saving would destroy something, or could not be done in one move."""
    recover(folder.resolve().parent)
    if holds_model(folder) and not overwrite:
        raise InputError(f"{folder} already holds a model. Pass --overwrite to replace it, or another --out.")
    if folder.exists() and not holds_model(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not a model folder. Give a new or empty folder.")
    if os.path.ismount(folder.resolve()) or folder.resolve() == Path.cwd():
        raise InputError(f"{folder} cannot be replaced. Give a folder inside it, such as {folder / 'model'}.")


def check_output(path: Path) -> None:
    """Refuse an output that would replace a file of any model folder, other than its report."""
    place = path.resolve()
    ours = place.name.lower() in (MANIFEST, *FILES, CONFIG, TRIALS) or re.fullmatch(
        _OPTIONAL, place.name.lower()
    )
    if ours and holds_model(place.parent):
        raise InputError(f"{path} belongs to the model in {place.parent}. Write to another file.")


def save_model(scorer: Scorer, folder: Path, page: Callable[[str], str], overwrite: bool) -> str:
    """Write the folder in one move, and return the model's id. `page` makes the HTML report for that id."""
    check_destination(folder, overwrite)
    if scorer.provenance.parent and scorer.provenance.parent == _identity(folder):
        _copy(folder, previous_of(folder))
    with _replacing(folder) as draft:
        storage.save_encoder(scorer.encoder, scorer.labels, draft)
        save_arrays(scorer.weights, draft / WEIGHTS)
        _write_json(draft / SETTINGS, asdict(scorer.settings))
        _write_json(draft / HISTORY, scorer.report | {"origin": asdict(scorer.provenance)})
        for index, table in enumerate(scorer.tables):
            table.save(draft / f"side-{index}.arrow")
        scorer.seen.save(draft)
        if scorer.background:
            scorer.background.save(draft)
        if scorer.live:
            scorer.live.save(draft)
        checksums = {path.name: digest(path) for path in sorted(draft.iterdir())}
        _write_json(draft / MANIFEST, {"format": FORMAT, "lowcross": __version__, "sha256": checksums})
        (draft / CONFIG).write_text(
            to_toml(scorer.provenance.given, scorer.provenance.joins), encoding="utf-8"
        )
        (draft / REPORT).write_text(page(saved_as := model_id(draft)), encoding="utf-8")
        for name in checksums:  # safetensors makes files that only their owner can read
            (draft / name).chmod((draft / MANIFEST).stat().st_mode)
    return saved_as


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A draft that takes a model's place. The user's own files stay, and the old model's all go."""
    with new_folder(folder) as draft:
        yield draft
        names = {path.name for path in draft.iterdir()}
    for path in folder.iterdir():
        if re.fullmatch(_OPTIONAL, path.name) and path.name not in names:
            path.unlink()


def _identity(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return identity(json.loads((folder / HISTORY).read_bytes())["history"])
    return None


def previous_of(folder: Path) -> Path:
    """Where a model is kept once its successor has taken its place."""
    return folder.resolve().with_name(f"{folder.resolve().name}.previous")


def _fill(draft: Path, source: Path) -> None:
    for path in source.iterdir():
        if path.name in (MANIFEST, *FILES, CONFIG, REPORT) or re.fullmatch(_OPTIONAL, path.name):
            shutil.copy(path, draft)


def _copy(source: Path, folder: Path) -> None:
    check_destination(folder, overwrite=True)
    with _replacing(folder) as draft:
        _fill(draft, source)


def swap_in(new: Path, folder: Path) -> None:
    """Copy a model into a folder in one move, and keep the one that was there. `new` may be that kept one."""
    check_destination(folder, overwrite=True)
    if not holds_model(folder):
        raise InputError(f"{folder} holds no model to replace. For the first one, copy or move the folder.")
    if (folder / MANIFEST).exists() and model_id(new) == model_id(folder):
        raise InputError(f"{folder} already holds the model of {new}.")
    with _replacing(folder) as draft:
        _fill(draft, new)
        _copy(folder, previous_of(folder))


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def model_id(folder: Path) -> str:
    """A short name that changes with every file that the model consists of."""
    return digest(_member(located(folder), MANIFEST))[:12]


def _member(folder: Path, name: str) -> Path:
    path = folder / name
    if not folder.is_dir() or not (holds_model(folder) or (folder / MANIFEST).exists()):
        raise InputError(f"{folder} is not a model folder. Give the folder that `train --out` wrote.")
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} is missing, or is a link out of the folder. Copy the whole folder again.")
    return path


def load_model(folder: Path, backend: Backend) -> Scorer:
    """Check every file, then read the model."""
    folder = located(folder)
    try:
        manifest = json.loads(_member(folder, MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has model format {manifest['format']}, and lowcross {__version__} reads up to"
                f" format {FORMAT}. Upgrade lowcross."
            )
        optional = [name for name in manifest["sha256"] if re.fullmatch(_OPTIONAL, name)]
        for name in (*FILES, *optional):
            if digest(_member(folder, name)) != manifest["sha256"][name]:
                raise InputError(f"{folder / name} is cut off or altered. Copy the model folder again.")
        return _read(folder, optional, backend)
    except InputError:
        raise
    except Exception as error:  # a stranger's files can be wrong in any way
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise InputError(f"{folder} is damaged ({reason}). Copy the model folder again.") from None


def _read(folder: Path, optional: list[str], backend: Backend) -> Scorer:
    stored = {"identity_start": False} | json.loads((folder / SETTINGS).read_bytes())  # as it was in format 1
    settings = ResolvedSettings(**parse_options(stored, f"{folder}: "))
    encoder, labels = storage.load_encoder(folder)
    report = dict(json.loads((folder / HISTORY).read_bytes()))
    origin = report.pop("origin")
    if "marks" in origin:  # their name in format 1
        origin["fingerprints"] = origin.pop("marks")
    weights = load_file(folder / WEIGHTS)
    if "pairwise" in weights:  # Format 1 stored one number.
        weights["pairwise"] = weights["pairwise"].reshape(-1)
    scorer = Scorer(settings, labels, encoder, weights, report, Provenance(**origin), backend)
    tables = sum(name.endswith(".arrow") for name in optional)
    scorer.tables = [SideTable.load(_member(folder, f"side-{index}.arrow")) for index in range(tables)]
    scorer.seen = seen.SeenRows.load(folder) if seen.FILE in optional else scorer.seen
    scorer.background = background.Background.load(folder, encoder) if background.FILE in optional else None
    scorer.live = memory.LiveMemory.load(folder) if memory.FILE in optional else None
    if {name: array.shape for name, array in scorer.weights.items()} != scorer.spec.shapes():
        raise ValueError("the weights do not fit the settings")
    for name, array in scorer.weights.items():
        if not name.endswith("num_batches_tracked") and not (
            array.dtype == np.float32 and np.isfinite(array).all()
        ):
            raise ValueError(f"{name} is not finite float32")
    # This proves that the parts fit, and loads the kernels before the first request.
    blanks = RecordChunk({name: [None] for name in scorer.columns}, str(folder), np.ones(1, int))
    scorer.outputs(scorer.score(Inputs(scorer).of_chunk(blanks)))
    return scorer
