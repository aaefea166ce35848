"""The model folder. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lowcross import __version__
from lowcross.data import saving
from lowcross.data.source import Source
from lowcross.errors import InputError
from lowcross.files import digest, new_folder, writing
from lowcross.model.architecture import outline_network
from lowcross.model.scorer import Scorer
from lowcross.nn.network import Network
from lowcross.settings import Settings, parse_options, to_toml

FORMAT = 1
MANIFEST, SETTINGS, WEIGHTS, HISTORY = (
    "manifest.json",
    "settings.json",
    "weights.safetensors",
    "training.json",
)
FILES = (SETTINGS, *saving.FILES, WEIGHTS, HISTORY)
CONFIG, REPORT = "config.toml", "report.html"  # for people: loading reads neither


def holds_model(folder: Path) -> bool:
    """Whether this is a model folder, whole or damaged."""
    return (folder / saving.ARRAYS).exists() or all((folder / name).exists() for name in (MANIFEST, SETTINGS))


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a place where saving would destroy something, or could not be done in one move."""
    if holds_model(folder) and not overwrite:
        raise InputError(f"{folder} already holds a model. Pass --overwrite to replace it, or another --out.")
    if folder.exists() and not holds_model(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not a model folder. Give a new or empty folder.")
    if folder.resolve().is_mount() or folder.resolve() == Path.cwd():
        raise InputError(f"{folder} cannot be replaced. Give a folder inside it, such as {folder / 'model'}.")


def save_weights(network: Network, path: Path) -> None:
    """Write a network's weights and buffers."""
    save_tensors(network.state_dict(), path)


def save_tensors(
    tensors: Mapping[str, torch.Tensor], path: Path, notes: dict[str, str] | None = None
) -> None:
    """Write a safetensors file, which takes no tensor that is a view of a larger one."""
    whole = {
        name: t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for name, t in tensors.items()
    }
    with writing(path):
        save_file(whole, path, notes)


def save_model(scorer: Scorer, folder: Path, page: str, overwrite: bool, scratch: Path | None = None) -> None:
    """Write the folder in one move. `page` is the HTML report."""
    check_destination(folder, overwrite)
    with new_folder(folder, scratch) as draft:
        saving.save_encoder(scorer.encoder, scorer.target, draft)
        save_weights(scorer.network, draft / WEIGHTS)
        _write_json(draft / SETTINGS, asdict(scorer.settings))
        _write_json(draft / HISTORY, scorer.report)
        checksums = {name: digest(draft / name) for name in FILES}
        _write_json(draft / MANIFEST, {"format": FORMAT, "lowcross": __version__, "sha256": checksums})
        (draft / CONFIG).write_text(to_toml(scorer.report["origin"]["given"]), encoding="utf-8")
        (draft / REPORT).write_text(page, encoding="utf-8")
        for name in FILES:  # safetensors makes files that only their owner can read
            (draft / name).chmod((draft / MANIFEST).stat().st_mode)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def model_id(folder: Path) -> str:
    """A short name that changes with every file that the model consists of."""
    return digest(_member(folder, MANIFEST))[:12]


def _member(folder: Path, name: str) -> Path:
    path = folder / name
    if not folder.is_dir() or not (holds_model(folder) or (folder / MANIFEST).exists()):
        raise InputError(f"{folder} is not a model folder. Give the folder that `train --out` wrote.")
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} is missing, or is a link out of the folder. Copy the whole folder again.")
    return path


def load_model(folder: Path) -> Scorer:
    """Check every file, then read the model."""
    try:
        manifest = json.loads(_member(folder, MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has model format {manifest['format']}, and lowcross {__version__} reads up to"
                f" format {FORMAT}. Upgrade lowcross."
            )
        for name in FILES:
            if digest(_member(folder, name)) != manifest["sha256"][name]:
                raise InputError(f"{folder / name} is cut off or altered. Copy the model folder again.")
        return _read(folder)
    except InputError:
        raise
    except Exception as error:  # a stranger's files can be wrong in any way
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise InputError(f"{folder} is damaged ({reason}). Copy the model folder again.") from None


def _read(folder: Path) -> Scorer:
    settings = Settings(**parse_options(json.loads((folder / SETTINGS).read_bytes()), f"{folder}: "))
    encoder, target = saving.load_encoder(folder)
    network = outline_network(settings, encoder.layout)  # no memory is taken on the settings' word
    # The copy frees the model from its file, which may be replaced while the model is in use.
    weights = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    for name, expected in network.state_dict().items():
        if weights[name].dtype != expected.dtype or not weights[name].sum().isfinite():
            raise ValueError(f"{name} is not finite float32")
    network.load_state_dict(weights, assign=True)
    scorer = Scorer(
        settings, target, encoder, network.eval(), dict(json.loads((folder / HISTORY).read_bytes()))
    )
    for blanks in Source([dict.fromkeys(encoder.inputs)]).chunks(encoder.inputs):
        scorer.score(blanks)  # proves that the parts fit, and loads the kernels ahead of the first request
    return scorer
