"""Every setting: the one source of defaults, flags, config keys and the options page."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from lowcross import parsers
from lowcross.errors import InputError, suggestion
from lowcross.parsers import Parser, choice, count, items, number, switch, text

# A value that `lowcross.training.defaults` chooses from the shape of the data.
AUTO: Any = "auto"

MODELS = ("lowrank", "full", "vector", "lr", "fm", "deepfm", "mlp")
_columns = items(text)
_share = number(0, 1, strict="high")
_positive = number(0, strict="low")


def _option(section: str, default: Any, parse: Parser, help: str, placeholder: str = "N") -> Any:
    if parse.__doc__ and "|" in parse.__doc__:
        placeholder = parse.__doc__
    if default == AUTO and "auto" not in placeholder:
        parse = choice(AUTO, otherwise=parse)
    metadata = {"section": section, "parse": parse, "help": help, "placeholder": placeholder}
    return field(default=default, metadata=metadata)


# Sections, in the order in which `--help` shows them.
COLUMNS, COMMON, ENCODING, NETWORK, OPTIMISER = SECTIONS = (
    "columns and rows",
    "common settings",
    "encoding",
    "network",
    "optimiser",
)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """How a model is trained. A setting `some_name` is also the config key and the flag `--some-name`."""

    label: str = _option(COLUMNS, "", text, "the column to predict", "COL")
    positive: str | None = _option(COLUMNS, None, text, "the label's value that means a click", "VALUE")
    categorical: tuple[str, ...] = _option(COLUMNS, (), _columns, "take these columns for ids", "COLS")
    numeric: tuple[str, ...] = _option(COLUMNS, (), _columns, "take these for quantities", "COLS")
    multi: tuple[str, ...] = _option(COLUMNS, (), _columns, "take these for lists of ids", "COLS")
    drop: tuple[str, ...] = _option(COLUMNS, (), _columns, "leave these out", "COLS")
    share: tuple[str, ...] = _option(
        COLUMNS, (), parsers.pairs, "give column A the vocabulary and embeddings of B", "A=B")
    weight: str | None = _option(COLUMNS, None, text, "a column of row weights; never a feature", "COL")
    negative_rate: float = _option(
        COLUMNS, 1.0, number(0, 1, strict="low"), "the share of non-clicks that the log kept", "RATE")
    group: str | None = _option(COLUMNS, None, text, "also measure AUC within each value of this", "COL")
    time: str | None = _option(COLUMNS, None, text, "split by this column: the newest rows test", "COL")
    split: str | None = _option(
        COLUMNS, None, parsers.split, "shares (8:1:1 if not given) or, with --time, cut-off times", "SPLIT")
    encoding: str = _option(COLUMNS, "utf-8", text, "the encoding of text files, such as gbk", "NAME")
    skip_bad_rows: bool = _option(
        COLUMNS, False, switch, "count and skip lines with too many or few cells, and a cut-off gzip's end")

    preset: str = _option(
        COMMON, "default", choice("default", "dcn42", "dcn42-prose"), "a set of defaults for all the rest")
    model: str = _option(COMMON, "lowrank", choice(*MODELS), "the kind of network")
    rank: int | str = _option(
        COMMON, "auto", choice("sqrt", "full", otherwise=count(1, 4096)),
        "a cross layer's rank: a number, auto (16, 32 or 64 by width), sqrt (half the width's root) or full")
    cross_layers: int = _option(COMMON, 2, count(1, 64), "the number of cross layers")
    norm: str = _option(
        COMMON, "none", choice("none", "batch", "layer", "both"),
        "BatchNorm on each cross term, LayerNorm on each cross layer's output")
    embedding_size: int = _option(COMMON, AUTO, count(1, 1024), "the size of each field's embedding")
    tower: tuple[int, ...] = _option(COMMON, AUTO, items(count(1, 16384)), "the tower's layer sizes", "N,N")
    dropout: float = _option(COMMON, AUTO, _share, "dropout after each tower layer but the last", "P")
    numbers: str = _option(
        COMMON, AUTO, choice("auto", "scaled", "buckets"), "a number as one input, or as an embedding too")
    counters: bool = _option(COMMON, True, switch, "feed the network each value's click counts")
    epochs: int = _option(COMMON, AUTO, count(1), "the most passes over the training rows")
    batch_size: int = _option(COMMON, AUTO, count(1), "rows in a forward and backward pass")
    accumulate: int = _option(COMMON, 1, count(1), "batches in a step")
    learning_rate: float = _option(COMMON, AUTO, _positive, "Adam's learning rate", "RATE")
    refit: bool = _option(COMMON, False, switch, "after measuring, train again on all the rows")
    seed: int = _option(COMMON, 0, count(0, 2**32 - 1), "decides the split, initial weights and order")
    device: str = _option(COMMON, AUTO, text, "cpu, cuda or cuda:1; auto takes a GPU if there is one", "NAME")
    precision: str = _option(
        COMMON, AUTO, choice("auto", "fp32", "bf16", "fp16"), "auto takes bf16 where the hardware has it")
    memory: float | None = _option(COMMON, None, parsers.size, "fit training into this much, as 2GB", "SIZE")
    checkpoint_every: float = _option(
        COMMON, 600.0, parsers.duration, "save a checkpoint this often, as 10m, and after each epoch", "TIME")

    separator: str | None = _option(ENCODING, None, text, "what parts the values in a list cell", "TEXT")
    max_length: int = _option(ENCODING, 50, count(1, 4096), "a list cell keeps its last N values")
    date_order: str | None = _option(ENCODING, None, choice("dmy", "mdy"), "how to read 01/02/2024")
    max_missing: float = _option(ENCODING, 1.0, number(0, 1), "drop columns with a larger blank share", "P")
    min_count: int = _option(ENCODING, AUTO, count(1), "values seen fewer times share one embedding")
    max_values: int = _option(
        ENCODING, 1_000_000, count(1, 2**30), "a vocabulary keeps its N most frequent values")
    scaling: str = _option(
        ENCODING, "quantile", choice("quantile", "minmax"), "scale numbers to a normal curve, or to [0, 1]")
    pairs: int = _option(ENCODING, AUTO, count(0, 1000), "the most pairs of fields that get counters")
    period: float | None = _option(
        ENCODING, None, parsers.duration,
        "with --time, counters see only earlier periods of this length (1d if not given)", "TIME")

    arrangement: str = _option(
        NETWORK, "parallel", choice("parallel", "cross-first", "tower-first", "cross-only"),
        "where the tower stands, relative to the cross stack")
    input_norm: bool = _option(NETWORK, False, switch, "BatchNorm on the input, x0")
    batch_norm_after: bool = _option(NETWORK, False, switch, "put the cross BatchNorm after the residual")
    tower_norm: bool = _option(NETWORK, False, switch, "BatchNorm in the tower")
    cross_dropout: float = _option(NETWORK, 0.0, _share, "dropout on each cross term", "P")
    init_scale: float = _option(NETWORK, 1.0, _positive, "a factor on the initial cross weights", "X")
    embedding_init: float = _option(
        NETWORK, 0.01, number(0), "the deviation of initial embeddings; at most 0.01 in lr, fm, deepfm", "X")
    curve_scale: float = _option(NETWORK, AUTO, _positive, "a factor on the curves that embed numbers", "X")
    whiten: float = _option(
        NETWORK, AUTO, number(0, 1), "decorrelate the scaled numbers, with a ridge of X; 0 for off", "X")

    optimiser: str = _option(
        OPTIMISER, "sparse", choice("sparse", "dense"),
        "sparse: AdamW, and a row-wise update of the embeddings in the batch; dense: Adam with L2 on all")
    weight_decay: float = _option(OPTIMISER, AUTO, number(0), "AdamW's decay, or dense Adam's L2", "X")
    embedding_rate: float = _option(OPTIMISER, AUTO, _positive, "the sparse update's learning rate", "RATE")
    embedding_decay: float = _option(
        OPTIMISER, AUTO, number(0, 100), "the sparse update shrinks embeddings e-fold X times an epoch", "X")
    id_dropout: float = _option(
        OPTIMISER, AUTO, number(0), "hide an id seen n times with a chance of K / (K + n)", "K")
    average: float = _option(
        OPTIMISER, AUTO, number(0), "keep the weights' moving average over X epochs; 0 for none", "X")
    warmup: int = _option(OPTIMISER, AUTO, count(0), "steps over which the learning rate rises")
    clip: float = _option(OPTIMISER, 10.0, number(0), "the largest norm of a step's gradient; 0 for any", "X")
    monitor: str = _option(OPTIMISER, "logloss", choice("logloss", "auc"), "what picks the best weights")
    patience: float = _option(OPTIMISER, AUTO, _positive, "stop after X epochs without a better model", "X")
    validations: int = _option(OPTIMISER, AUTO, count(1, 1000), "how often an epoch the model is validated")
# fmt: on


_DCN42 = {
    "cross_layers": 3,
    "norm": "batch",
    "embedding_size": 16,
    "tower": (256, 128, 64),
    "dropout": 0.3,
    "numbers": "scaled",
    "scaling": "minmax",
    "counters": False,
    "max_missing": 0.3,
    "min_count": 1,
    "embedding_init": 1.0,
    "whiten": 0.0,
    "optimiser": "dense",
    "learning_rate": 3e-4,
    "weight_decay": 1e-5,
    "batch_size": 1024,
    "epochs": 20,
    "monitor": "auc",
    "patience": 3.0,
    "validations": 1,
    "id_dropout": 0.0,
    "average": 0.0,
    "warmup": 0,
    "clip": 0.0,
    "precision": "fp32",
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "dcn42": _DCN42,
    "dcn42-prose": _DCN42 | {"input_norm": True, "norm": "both"},
}
OPTIONS = {option.name: option for option in fields(Settings)}


def _section(name: str) -> tuple[str, ...]:
    return tuple(option.name for option in OPTIONS.values() if option.metadata["section"] == name)


# The settings that decide the encoded rows.
DATA_SETTINGS = (*_section(COLUMNS), *_section(ENCODING), "numbers", "counters", "seed")
# What a model that goes on from another cannot change, and what it does not inherit.
_FIXED = (
    "categorical numeric multi drop share negative_rate numbers counters model rank cross_layers norm"
    " embedding_size tower separator max_length scaling pairs arrangement input_norm batch_norm_after"
    " tower_norm curve_scale whiten"
).split()
_OWN = ("split", "encoding", "skip_bad_rows", "refit", "device", "precision", "memory")


def flag(name: str) -> str:
    """A setting's flag."""
    return "--" + name.replace("_", "-")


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
        if name not in OPTIONS:
            raise InputError(f"{origin}there is no setting {key!r}. {suggestion(name, OPTIONS)}")
        if value is not None:
            parsed[name] = parse_value(name, value, OPTIONS[name].metadata["parse"], origin)
    return parsed


def chosen_options(options: Mapping[str, Any], config: str | PathLike[str] | None = None) -> dict[str, Any]:
    """What the user chose. Options beat the config file."""
    return (_read_config(Path(config).expanduser()) if config else {}) | parse_options(options)


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """The chosen options, over their preset."""
    if "label" not in chosen:
        raise InputError("name the column to predict with --label.")
    return Settings(**PRESETS[chosen.get("preset", "default")] | dict(chosen))


def inherit(earlier: Settings, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> Settings:
    """The settings for going on from a model: the chosen options, over those that the model was `given`."""
    fixed = {name: getattr(earlier, name) for name in _FIXED}
    for name, value in fixed.items():
        if chosen.get(name, value) not in (value, AUTO):
            raise InputError(f"the --init model has {flag(name)} {value}, which cannot change. Leave it out.")
    kept = parse_options({name: value for name, value in given.items() if name not in _OWN})
    return Settings(**kept | PRESETS[chosen.get("preset", "default")] | dict(chosen) | fixed)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return parse_options(tomllib.loads(path.read_text(encoding="utf-8-sig")), f"{path}: ")
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}. Write lines such as norm = "layer".'
        ) from None


def to_toml(given: Mapping[str, Any]) -> str:
    """A config file of the settings that differ from their preset's, without those of the machine."""
    preset = asdict(Settings(**PRESETS[given["preset"]])) | {"preset": "default"}
    return "".join(
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in given.items()
        if json.dumps(value) != json.dumps(preset[name]) and name not in ("device", "precision", "memory")
    )
