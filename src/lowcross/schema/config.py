"""Builds the settings from flags, keywords, a config file, a preset and an earlier model."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowcross.errors import InputError, suggestion
from lowcross.files import AnyPath, as_path
from lowcross.schema.parsers import Parser
from lowcross.schema.presets import PRESETS
from lowcross.schema.settings import (
    AUTO,
    MACHINE_SETTINGS,
    OPTIONS,
    TURNED_OFF_BY_NO,
    ResolvedSettings,
    Settings,
    flag,
)

# These options are data, which may be frames, so `Settings` does not hold them.
TABLES = ("join", "outcomes")
# A model that goes on from another cannot change these.
_FIXED = (
    "categorical numeric multi drop share negative_rate numbers counters model rank cross_layers norm"
    " embedding_size tower separator max_length scaling pairs arrangement input_norm batch_norm_after"
    " tower_norm curve_scale whiten user item delay history attend"
    " live_memory given position features text text_model request_features"
).split()
# It does not inherit these, which belong to one run or one machine.
_NOT_INHERITED = ("split", "encoding", "skip_bad_rows", "refit", *MACHINE_SETTINGS)
# What CatBoost, LightGBM, scikit-learn and PyTorch call some of the settings.
_ELSEWHERE = {
    "lr": "learning_rate",
    "n_jobs": "threads",
    "thread_count": "threads",
    "random_state": "seed",
    "cat_features": "categorical",
    "target": "label",
    "iterations": "epochs",
}


def parse_value(name: str, value: Any, parse: Parser, origin: str = "") -> Any:
    """Read one option's value, or say what it takes."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{origin}{flag(name)} takes {error}, not {value!r}.") from None


def parse_options(options: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """Check names and values. A value of None counts as not given."""
    parsed = {}
    for key, value in options.items():
        name = key.replace("-", "_")
        if name.startswith("no_") and name[3:] in TURNED_OFF_BY_NO and isinstance(value, bool):
            name, value = name[3:], False if value else None  # as the flag is written
        if name not in OPTIONS:
            hint = suggestion(_ELSEWHERE.get(name, name), [*OPTIONS, *TABLES])
            raise InputError(f"{origin}there is no setting {key!r}. {hint}")
        if value is not None and not (name == "label" and isinstance(value, str) and not value):
            parsed[name] = parse_value(name, value, OPTIONS[name].metadata["parse"], origin)
    return parsed


def chosen_options(options: Mapping[str, Any], config: AnyPath | None = None) -> dict[str, Any]:
    """The settings that the user chose, and any `TABLES`.

    An option wins over the config file.
    """
    given = dict(options)
    return (_read_config(as_path(config)) if config else {}) | take_tables(given) | parse_options(given)


def take_tables(options: dict[str, Any]) -> dict[str, Any]:
    """Take the tables out of the options."""
    return {name: table for name in TABLES if (table := options.pop(name, None)) is not None}


def with_preset(chosen: Mapping[str, Any]) -> Settings:
    """The chosen options, with their preset's defaults for the rest."""
    if not (
        chosen.get("label") or chosen.get("value_label") or all(map(chosen.get, ("time", "user", "item")))
    ):
        raise InputError(
            "name the column to predict with --label. If every row is a click or a purchase,"
            " give --time, --user and --item in its place."
        )
    return Settings(**PRESETS[chosen.get("preset", "default")] | dict(chosen))


def inherit(earlier: ResolvedSettings, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> Settings:
    """The settings for going on from a model: the chosen options, over those that the model was `given`."""
    fixed = {name: getattr(earlier, name) for name in _FIXED}
    for name, value in fixed.items():
        if chosen.get(name, value) not in (value, AUTO):
            raise InputError(f"the --init model has {flag(name)} {value}, which cannot change. Leave it out.")
    kept = parse_options({name: value for name, value in given.items() if name not in _NOT_INHERITED})
    if earlier.time:  # It goes on by the same clock, whether that was named or found.
        kept["time"] = earlier.time
    return Settings(**kept | PRESETS[chosen.get("preset", "default")] | dict(chosen) | fixed)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return take_tables(written) | parse_options(written, f"{path}: ")
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}. Write lines such as norm = "layer".'
        ) from None


def to_toml(given: Mapping[str, Any], joins: list[str], outcomes: list[str]) -> str:
    """A config file of the settings that differ from their preset's, without those of the machine."""
    preset = Settings(**PRESETS[given["preset"]]).as_json() | {
        "preset": "default",
        "join": [],
        "outcomes": [],
    }
    return "".join(
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in {**given, "join": joins, "outcomes": outcomes}.items()
        if json.dumps(value) != json.dumps(preset[name]) and name not in MACHINE_SETTINGS
    )
