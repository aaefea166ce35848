"""Reads and writes the model folder, which docs/formats.md describes."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lowcross import __version__, migrations
from lowcross.arrays import save_arrays
from lowcross.errors import InputError
from lowcross.features import background, seen, storage
from lowcross.files import digest, flush, located, new_folder, recover
from lowcross.live import memory
from lowcross.live.memory import LiveMemory
from lowcross.model.provenance import Provenance, identity
from lowcross.model.report import Report
from lowcross.model.scorer import Backend, Scorer
from lowcross.model.trained import TrainedModel
from lowcross.pipeline import content, pipeline, sentences
from lowcross.pipeline.batch import Batch
from lowcross.schema.config import parse_options, to_toml
from lowcross.schema.settings import ResolvedSettings
from lowcross.stored import FORMAT, Files, read_files, write_json
from lowcross.tables.records import blank_row
from lowcross.threads import meanwhile

MANIFEST, SETTINGS = "manifest.json", "settings.json"
WEIGHTS, HISTORY = "weights.safetensors", "training.json"
CONFIG, REPORT = "config.toml", "report.html"  # for people: loading reads neither
_LOADED = "|".join(
    [
        *map(re.escape, [SETTINGS, WEIGHTS, HISTORY, pipeline.FILE, *storage.FILES]),
        *map(re.escape, [background.FILE, seen.FILE, memory.FILE, *content.FILES, *sentences.FILES]),
        r"side-\d+\.arrow",
    ]
)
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
    ours = place.name.lower() in (MANIFEST, CONFIG, TRIALS) or re.fullmatch(_LOADED, place.name.lower())
    if ours and holds_model(place.parent):
        raise InputError(f"{path} belongs to the model in {place.parent}. Write to another file.")


def save_model(
    model: TrainedModel, live: LiveMemory | None, folder: Path, page: Callable[[str], str], overwrite: bool
) -> str:
    """Write the folder in one move, and return the model's id. `page` makes the HTML report for that id."""
    check_destination(folder, overwrite)
    origin = model.provenance
    if origin.parent and origin.parent == _identity(folder):
        _copy(folder, previous_of(folder))
    with _replacing(folder) as draft:
        model.pipeline.save(draft)
        model.seen.save(draft)
        model.background.save(draft)
        if live:
            live.save(draft)
        storage.save_labels(model.labels, draft)
        save_arrays(model.scorer.weights, draft / WEIGHTS)
        write_json(draft / SETTINGS, asdict(model.settings))
        write_json(draft / HISTORY, model.report.as_dict() | {"origin": asdict(origin)})
        paths = sorted(draft.iterdir())
        with meanwhile(lambda: list(map(flush, paths))):
            checksums = {path.name: digest(path) for path in paths}
        write_json(draft / MANIFEST, {"format": FORMAT, "lowcross": __version__, "sha256": checksums})
        (draft / CONFIG).write_text(to_toml(origin.given, origin.joins, origin.outcomes), encoding="utf-8")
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
        if re.fullmatch(_LOADED, path.name) and path.name not in names:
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
        if path.name in (MANIFEST, CONFIG, REPORT) or re.fullmatch(_LOADED, path.name):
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


def load_model(folder: Path, backend: Backend) -> tuple[TrainedModel, LiveMemory | None]:
    """Check every file, then read the model and its live state."""
    folder = located(folder)
    try:
        manifest = json.loads(_member(folder, MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has model format {manifest['format']}, and lowcross {__version__} reads up to"
                f" format {FORMAT}. Upgrade lowcross."
            )
        names = [name for name in manifest["sha256"] if re.fullmatch(_LOADED, name)]
        for name in names:
            if digest(_member(folder, name)) != manifest["sha256"][name]:
                raise InputError(f"{folder / name} is cut off or altered. Copy the model folder again.")
        files = read_files(folder, names)
        migrations.upgrade_model(files, manifest["format"])
        return _build(files, folder, backend)
    except InputError:
        raise
    except Exception as error:  # a stranger's files can be wrong in any way
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise InputError(f"{folder} is damaged ({reason}). Copy the model folder again.") from None


def _build(files: Files, folder: Path, backend: Backend) -> tuple[TrainedModel, LiveMemory | None]:
    settings = ResolvedSettings(**parse_options(files[SETTINGS], f"{folder}: "))
    stages = pipeline.Pipeline.load(files)
    scorer = Scorer(settings, storage.load_labels(files), stages.encoder, files[WEIGHTS], backend)
    if {name: array.shape for name, array in scorer.weights.items()} != scorer.spec.shapes():
        raise ValueError("the weights do not fit the settings")
    for name, array in scorer.weights.items():
        is_finite = array.dtype == np.float32 and np.isfinite(array).all()
        if not is_finite and not name.endswith("num_batches_tracked"):
            raise ValueError(f"{name} is not finite float32")
    live = LiveMemory.load(files, stages.live) if stages.live else None
    # This proves that the parts fit, and loads the kernels before the first request.
    _, rows = stages.apply(Batch.of(blank_row(stages.columns)), live)
    scorer.outputs(scorer.logits(rows.codes, rows.values))
    report, origin = Report.from_dict(files[HISTORY]), Provenance(**files[HISTORY]["origin"])
    rows_kept = background.Background.load(files, stages.encoder), seen.SeenRows.load(files)
    return TrainedModel(stages, scorer, *rows_kept, report, origin), live
