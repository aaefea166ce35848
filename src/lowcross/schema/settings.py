"""Lists every setting. This is the one source of the defaults, flags, config keys and options page."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Final, Generic, Literal, Never, TypeVar

from lowcross.schema import parsers
from lowcross.schema.parsers import Choice, Parser, count, items, number, switch

AUTO: Final = "auto"
Auto = Literal["auto"]
Open = TypeVar("Open")  # `Auto` while a setting may be left for training to choose, and `Never` afterwards

MODELS = ("lowrank", "full", "vector", "lr", "fm", "deepfm", "mlp")
TOP_K, MOST_ITEMS = 10, 1000  # the items in a list that is recommended: by default, and at most
_columns = items(parsers.text)
_share = number(0, 1, strict="high")
_positive = number(0, strict="low")


def _option(section: str, default: Any, parse: Parser, help: str, placeholder: str = "N") -> Any:
    if isinstance(parse, Choice) and not parse.otherwise:
        placeholder = "|".join(parse.words)
    if default == AUTO and "auto" not in placeholder:
        parse = Choice(AUTO, otherwise=parse)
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
class BaseSettings(Generic[Open]):
    """How a model is trained. A setting `some_name` is also a config key and the flag `--some-name`.

    `numbers`, `min_count` and `pairs` can stay at `auto`, and so can the recipe's `rank`. The encoder or
    the network's spec then holds what was chosen.
    """

    label: str = _option(COLUMNS, "", parsers.names, "the column to predict, or several", "COLS")
    value_label: tuple[str, ...] = _option(
        COLUMNS, (), _columns, "labels that are numbers, such as watch time", "COLS")
    given: tuple[str, ...] = _option(
        COLUMNS, (), parsers.pairs, "label A can happen only where label B did", "A=B")
    position: str | None = _option(
        COLUMNS, None, parsers.text, "the column of where each item was shown, to correct for that", "COL")
    positive: str | None = _option(
        COLUMNS, None, parsers.text, "the label's value that means a click", "VALUE")
    categorical: tuple[str, ...] = _option(COLUMNS, (), _columns, "treat these columns as ids", "COLS")
    numeric: tuple[str, ...] = _option(COLUMNS, (), _columns, "treat these columns as numbers", "COLS")
    multi: tuple[str, ...] = _option(COLUMNS, (), _columns, "treat these columns as lists of ids", "COLS")
    text: tuple[str, ...] = _option(COLUMNS, (), _columns, "treat these columns as free text", "COLS")
    text_model: str | None = _option(
        COLUMNS, None, parsers.text,
        "also read text with this sentence encoder, from Hugging Face or a folder", "NAME")
    features: tuple[str, ...] = _option(COLUMNS, (), _columns, "read only these columns as features", "COLS")
    drop: tuple[str, ...] = _option(COLUMNS, (), _columns, "leave these columns out", "COLS")
    trust: tuple[str, ...] = _option(
        COLUMNS, (), _columns, "keep these columns as features although they look like outcomes", "COLS")
    share: tuple[str, ...] = _option(
        COLUMNS, (), parsers.pairs, "give column A the vocabulary and embeddings of B", "A=B")
    weight: str | None = _option(
        COLUMNS, None, parsers.text, "a column of row weights, which is never a feature", "COL")
    negative_rate: float = _option(
        COLUMNS, 1.0, number(0, 1, strict="low"), "the share of non-clicks that the log kept", "RATE")
    group: str | None = _option(
        COLUMNS, None, parsers.text, "also measure AUC within each value of this column", "COL")
    time: str | Literal[False] | None = _option(
        COLUMNS, None, parsers.name_or_off,
        "the column of times to split by, if lowcross does not find it", "COL")
    timezone: str = _option(
        COLUMNS, "UTC", parsers.zone, "the zone of times that have none, such as Asia/Shanghai", "NAME")
    request: str | None = _option(
        COLUMNS, None, parsers.text,
        "the column that marks the rows shown together, if it is not found", "COL")
    request_features: bool = _option(
        COLUMNS, True, switch, "set each row beside the others of its request, where that helps")
    user: str | None = _option(COLUMNS, None, parsers.text, "give the users live features", "COL")
    item: str | None = _option(COLUMNS, None, parsers.text, "give the items live features", "COL")
    delay: float = _option(COLUMNS, 60.0, parsers.delay, "how long a label takes to be known", "TIME")
    history: int = _option(
        COLUMNS, 0, count(0, 200), "also embed recent_items, the user's last N clicked items")
    attend: tuple[str, ...] = _option(
        COLUMNS, (), parsers.pairs, "weigh the values of list A by their likeness to the row's B", "A=B")
    split: str | None = _option(
        COLUMNS, None, parsers.split,
        "the shares of training, validation and test rows (8:1:1), or cut-off times", "SPLIT")
    encoding: str = _option(COLUMNS, "utf-8", parsers.text, "the encoding of text files, such as gbk", "NAME")
    skip_bad_rows: bool = _option(
        COLUMNS, False, switch, "skip and count lines that cannot be read, instead of stopping")

    preset: str = _option(
        COMMON, "default", Choice("default", "dcn42", "dcn42-prose"),
        "a set of defaults for the other settings")
    blend: tuple[str, ...] = _option(
        COMMON, (), parsers.weighted, "the labels' weights in the output `score`, as click=1,buy=5", "A=X")
    model: str = _option(COMMON, "lowrank", Choice(*MODELS), "the kind of network")
    rank: int | Literal["auto", "sqrt", "full"] = _option(
        COMMON, "auto", Choice("sqrt", "full", otherwise=count(1, 4096)),
        "a cross layer's rank: a number, auto (16, 32 or 64), sqrt (half the width's root) or full")
    cross_layers: int = _option(COMMON, 2, count(1, 64), "the number of cross layers")
    norm: str = _option(
        COMMON, "none", Choice("none", "batch", "layer", "both"),
        "BatchNorm on each cross term, LayerNorm on each cross layer's output")
    embedding_size: int | Open = _option(COMMON, AUTO, count(1, 1024), "the size of each field's embedding")
    tower: tuple[int, ...] | Open = _option(
        COMMON, AUTO, items(count(1, 16384)), "the tower's layer sizes", "N,N")
    dropout: float | Open = _option(COMMON, AUTO, _share, "dropout after each tower layer but the last", "P")
    numbers: str = _option(
        COMMON, AUTO, Choice("auto", "scaled", "buckets"),
        "scaled gives each number one input, and buckets an embedding too")
    counters: bool = _option(COMMON, True, switch, "feed the network each value's click counts")
    epochs: int | Open = _option(COMMON, AUTO, count(1), "the most passes over the training rows")
    batch_size: int | Open = _option(COMMON, AUTO, count(1), "the rows in one forward and backward pass")
    accumulate: int = _option(COMMON, 1, count(1), "the batches whose gradients are added up for one step")
    learning_rate: float | Open = _option(COMMON, AUTO, _positive, "Adam's learning rate", "RATE")
    refit: bool = _option(COMMON, False, switch, "after measuring, train again on all the rows")
    seed: int = _option(
        COMMON, 0, count(0, 2**32 - 1), "the seed of the split, the initial weights and the rows' order")
    device: str = _option(
        COMMON, AUTO, parsers.text, "cpu, cuda or cuda:1; auto takes a GPU if PyTorch has one", "NAME")
    threads: int | None = _option(
        COMMON, None, count(1, 1024), "CPU threads; by default, what the container and the affinity allow")
    precision: str = _option(
        COMMON, AUTO, Choice("auto", "fp32", "bf16", "fp16"),
        "the precision of training; auto takes bf16 where that is faster")
    memory: float | None = _option(
        COMMON, None, parsers.size, "fit training into this much memory, such as 2GB", "SIZE")
    checkpoint_every: float = _option(
        COMMON, 600.0, parsers.duration,
        "save a checkpoint after each epoch and this often, such as 10m", "TIME")

    separator: str | None = _option(
        ENCODING, None, parsers.text, "an unusual mark between the values of a list, such as /", "TEXT")
    max_length: int = _option(ENCODING, 50, count(1, 4096), "a list cell keeps its last N values")
    date_order: str | None = _option(ENCODING, None, Choice("dmy", "mdy"), "how to read 01/02/2024")
    max_missing: float = _option(
        ENCODING, 1.0, number(0, 1), "drop columns that are blank in more than this share of rows", "P")
    min_count: int | Auto = _option(ENCODING, AUTO, count(1), "values seen fewer times share one embedding")
    max_values: int = _option(
        ENCODING, 1_000_000, count(1, 2**30), "a vocabulary keeps its N most frequent values")
    scaling: str = _option(
        ENCODING, "quantile", Choice("quantile", "minmax"), "scale numbers to a normal curve, or to [0, 1]")
    pairs: int | Auto = _option(ENCODING, AUTO, count(0, 1000), "the most pairs of fields that get counters")
    live_memory: float = _option(
        ENCODING, 400e6, parsers.size, "the most memory that live features may take", "SIZE")
    period: float | None = _option(
        ENCODING, None, parsers.duration,
        "in a log with times, counters see only earlier periods of this length (usually 1d)", "TIME")

    arrangement: str = _option(
        NETWORK, "parallel", Choice("parallel", "cross-first", "tower-first", "cross-only"),
        "where the tower stands, relative to the cross stack")
    input_norm: bool = _option(NETWORK, False, switch, "BatchNorm on the input, x0")
    batch_norm_after: bool = _option(NETWORK, False, switch, "put the cross BatchNorm after the residual")
    tower_norm: bool = _option(NETWORK, False, switch, "BatchNorm in the tower")
    cross_dropout: float = _option(NETWORK, 0.0, _share, "dropout on each cross term", "P")
    init_scale: float = _option(NETWORK, 1.0, _positive, "a factor on the initial cross weights", "X")
    identity_start: bool = _option(
        NETWORK, True, switch, "start each cross layer as the identity, and the head on it at zero")
    embedding_init: float = _option(
        NETWORK, 0.01, number(0), "the standard deviation of the initial embeddings", "X")
    curve_scale: float | Open = _option(
        NETWORK, AUTO, _positive, "a factor on the curves that embed numbers", "X")
    whiten: float | Open = _option(
        NETWORK, AUTO, number(0, 1), "decorrelate the scaled numbers, with a ridge of X; 0 for off", "X")

    optimiser: str = _option(
        OPTIMISER, "sparse", Choice("sparse", "dense"),
        "sparse updates only the embeddings in the batch, and dense runs Adam on every weight")
    weight_decay: float | Open = _option(OPTIMISER, AUTO, number(0), "AdamW's decay, or dense Adam's L2", "X")
    embedding_rate: float | Open = _option(
        OPTIMISER, AUTO, _positive, "the embeddings' learning rate", "RATE")
    embedding_decay: float | Open = _option(
        OPTIMISER, AUTO, number(0, 100), "shrink the embeddings by a factor of exp(X) in each epoch", "X")
    id_dropout: float | Open = _option(
        OPTIMISER, AUTO, number(0), "hide an id seen n times with a chance of K / (K + n)", "K")
    average: float | Open = _option(
        OPTIMISER, AUTO, number(0), "keep the weights' moving average over X epochs; 0 for none", "X")
    warmup: int | Open = _option(
        OPTIMISER, AUTO, count(0), "the steps over which the learning rate rises at the start")
    clip: float = _option(OPTIMISER, 10.0, number(0), "the largest norm of a step's gradient; 0 for any", "X")
    monitor: str = _option(
        OPTIMISER, "logloss", Choice("logloss", "auc"), "the validation metric that picks the best weights")
    focus: str | None = _option(
        OPTIMISER, None, parsers.text, "judge weights, trials and compared models by this one label", "COL")
    patience: float | Open = _option(
        OPTIMISER, AUTO, _positive, "stop after X epochs without a better model", "X")
    validations: int | Open = _option(
        OPTIMISER, AUTO, count(1, 1000), "how many times in each epoch the model is validated")

    @property
    def positives(self) -> bool:
        """Whether the log has no label, since every row is a click, a view or a purchase."""
        return not (self.label or self.value_label)

    def as_json(self) -> dict[str, Any]:
        """The settings as they read back from a JSON file."""
        return dict(json.loads(json.dumps(asdict(self))))
# fmt: on


class Settings(BaseSettings[Auto]):
    """The settings as the user gave them."""


class ResolvedSettings(BaseSettings[Never]):
    """The settings once training has made every choice that was left to it."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        if unresolved := [name for name in CHOSEN_BY_TRAINING if getattr(self, name) == AUTO]:
            raise ValueError(f"{', '.join(unresolved)} must not be auto")


OPTIONS = {option.name: option for option in fields(Settings)}
CHOSEN_BY_TRAINING = tuple(
    name
    for name, option in OPTIONS.items()
    if option.default == AUTO and name not in ("rank", "numbers", "min_count", "pairs")
)


def _section(name: str) -> tuple[str, ...]:
    return tuple(option.name for option in OPTIONS.values() if option.metadata["section"] == name)


# These also have a flag that begins with --no-.
TURNED_OFF_BY_NO = ("time", *(name for name, option in OPTIONS.items() if option.metadata["parse"] is switch))
# These belong to the machine: a config file is written without them, and --init does not inherit them.
MACHINE_SETTINGS = ("device", "threads", "precision", "memory")
# These may differ when a run is resumed.
RESUMABLE_SETTINGS = ("device", "threads", "checkpoint_every")
# The settings that decide the encoded rows.
DATA_SETTINGS = (*_section(COLUMNS), *_section(ENCODING), "numbers", "counters", "seed")


def flag(name: str) -> str:
    """A setting's flag."""
    return "--" + name.replace("_", "-")
