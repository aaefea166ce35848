"""Fitting the encoder to the training rows: roles from a sample, then vocabularies and ranges from all."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import torch

from lowcross.data import cells, times
from lowcross.data.encoder import KNOTS, Encoder, Field, Vocabulary, read_numbers
from lowcross.data.pairs import choose_counters
from lowcross.data.roles import FEATURES, MAX_WORDS, Column, chosen_roles, infer_role
from lowcross.data.source import Chunk
from lowcross.data.split import TRAIN, Log
from lowcross.data.tally import Tally
from lowcross.errors import InputError, listing, megabytes
from lowcross.progress import log as logger
from lowcross.settings import AUTO, Settings

SAMPLE_ROWS, SAMPLE_CELLS = 50_000, 4_000_000
MOST_EMBEDDED_NUMBERS = 100  # with more numeric columns than this, `--numbers auto` only scales them


def fit_encoder(log: Log) -> tuple[Encoder, int]:
    """The encoder, whose counters are yet to be filled, and the number of training rows."""
    settings = log.settings
    shared = _shared_columns(log)
    chosen = chosen_roles(log.source, settings)
    special = {settings.weight: "weight", settings.label: "label"}
    names = [name for name in log.source.columns if name not in special]
    sample, labels = _sample(log, [name for name in names if chosen.get(name) != "drop"])
    columns = {}
    for name in log.source.columns:
        if name in special:
            columns[name] = Column(name, special[name], f"--{special[name]}")
        elif chosen.get(name) == "drop":
            columns[name] = Column(name, "dropped", "--drop")
        elif name == settings.time and name not in chosen and log.time_form == "number":
            columns[name] = Column(name, "dropped", "--time; it only orders the rows")
        else:
            columns[name] = infer_role(name, sample, chosen.get(name), settings)
    for name in {*shared, *shared.values()}:
        if columns[name].role not in ("categorical", "multi"):
            if name in chosen or name in special:
                raise InputError(f"--share needs columns of ids, and {name!r} is {columns[name].role}.")
            columns[name] = Column(name, "categorical", "--share")
        columns[name].forced = True
    fields = [item for column in columns.values() for item in _fields(column, sample, settings)]
    census = _Census(columns, fields, shared, settings)
    census.take(log)
    encoder = census.encoder(sample)
    for column in encoder.columns.values():
        if column.role == "time" and not settings.time:
            column.reason += "; if they tell when each row happened, --time gives a more honest split"
    if settings.counters and settings.time and log.training_periods < 3:
        logger.warning(
            "the training rows span fewer than three periods, so there is little past to count and counters"
            " are off. For a log this short, pass a shorter period, as in --period 1h."
        )
    elif settings.counters:
        codes = encoder.encode(sample)[0]
        encoder.counters = choose_counters(encoder, codes, labels, census.rows, settings.pairs)
    return encoder, census.rows


def count_values(encoder: Encoder, log: Log) -> tuple[dict[int, tuple[pa.Array, np.ndarray]], int]:
    """A new log's values and counts for each of an encoder's vocabularies, and its training rows."""
    fields = [replace(item) for item in encoder.fields]
    owners = {item.name: str(item.vocabulary) for item in fields if item.slots}
    census = _Census(deepcopy(encoder.columns), fields, owners, log.settings)
    census.counted = set(owners)
    census.take(log)
    return {int(owner): tally.result() for owner, tally in census.tallies.items()}, census.rows


def least_count(item: Field, settings: Settings) -> int:
    """How often a value must be seen to get an embedding of its own."""
    return settings.min_count if settings.min_count != AUTO else 10 if item.knots else 2


def _shared_columns(log: Log) -> dict[str, str]:
    """For each column that borrows a vocabulary, the column that owns it."""
    pairs = [
        [log.source.find(name, " for --share") for name in pair.split("=")] for pair in log.settings.share
    ]
    shared = {borrower: owner for borrower, owner in pairs}  # noqa: C416
    if chained := set(shared) & set(shared.values()):
        raise InputError(
            f"{listing(chained)} is on both sides of --share. Name one owner on each right side."
        )
    return shared


def _sample(log: Log, names: list[str]) -> tuple[Chunk, np.ndarray]:
    """Training rows taken at random from the whole log, in their order, and their labels."""
    if not names:
        raise InputError(f"{log.source.name} has no column to learn from. Check its separator and --drop.")
    wanted = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 1000))
    chance, random = wanted / max(log.rows * log.training_share, 1), np.random.default_rng(0)
    chunks, labels = [], []
    for found in log.read(names, "Sampling columns", only_training=True):
        taken = random.random(len(found.chunk)) < chance
        chunks.append(found.chunk.select(taken))
        labels.append(found.labels[taken])
    if not sum(map(len, chunks)):
        raise InputError("no rows are left to train on. Check --split.")
    columns = {name: _join(name, [chunk[name] for chunk in chunks]) for name in names}
    rows = np.concatenate([chunk.rows for chunk in chunks])
    decimal_comma = any(chunk.decimal_comma for chunk in chunks)
    return Chunk(columns, log.source.name, rows, decimal_comma), np.concatenate(labels)


def _join(name: str, pieces: list[pa.Array]) -> pa.Array:
    """One array from files that may each have typed the column in their own way."""
    if len({piece.type for piece in pieces}) == 1:
        return pa.concat_arrays(pieces)
    kind = pa.list_(pa.string()) if any(map(cells.is_list, pieces)) else None
    try:
        return pa.concat_arrays([piece.cast(kind) if kind else cells.text(piece) for piece in pieces])
    except pa.ArrowException:
        kinds = listing({piece.type for piece in pieces})
        raise InputError(
            f"the files give column {name!r} the types {kinds}. Use one, or --drop it."
        ) from None


def _fields(column: Column, sample: Chunk, settings: Settings) -> list[Field]:
    name = column.name
    if column.role != "time":
        kind = {"categorical": "id", "multi": "list", "numeric": "number"}.get(column.role)
        return [Field(name, name, kind)] if kind else []
    seconds, _ = times.seconds(sample[name], column.form)
    days = (np.nanmax(seconds) - np.nanmin(seconds)) / times.DAY
    # The date itself would only be out of range in serving if it is the time of the event.
    wanted = {"hour": True, "weekday": True, "month": days > 365, "day": name != settings.time}
    stem = f"{name}."
    while any(other.startswith(stem) for other in sample.columns):  # no field may take a column's name
        stem += "."
    return [Field(stem + part, name, part) for part in times.PARTS if wanted[part]]


class _Census:
    """Counts and ranges over all training rows, and the encoder that follows from them."""

    def __init__(
        self, columns: dict[str, Column], fields: list[Field], shared: dict[str, str], settings: Settings
    ) -> None:
        self.columns, self.fields, self.settings = columns, fields, settings
        self.numbers = [item for item in fields if item.kind not in ("id", "list")]
        few = sum(item.kind == "number" for item in fields) <= MOST_EMBEDDED_NUMBERS
        self.embed_numbers = few if settings.numbers == AUTO else settings.numbers == "buckets"
        self.counted = {
            item.name for item in self.numbers if self.embed_numbers or item.kind not in ("number", "day")
        }
        self.owner = {item.name: shared.get(item.name, item.name) for item in fields}
        self.tallies: dict[str, Tally] = defaultdict(lambda: Tally(settings.max_values))
        self.rows = 0
        self.blanks = dict.fromkeys(self.owner, 0)
        self.long_cells: dict[str, int] = defaultdict(int)
        self.low, self.high = np.full(len(self.numbers), np.inf), np.full(len(self.numbers), -np.inf)

    def take(self, log: Log) -> None:
        """Go through the log once."""
        names = [column.name for column in self.columns.values() if column.role in FEATURES]
        for rows in log.read(names, "Counting values", only_training=True):
            assert rows.part == TRAIN
            self.rows += len(rows.chunk)
            self._count_numbers(rows.chunk)
            for item in self.fields:
                if item.kind == "id":
                    self._count_ids(item, cells.canonical(rows.chunk.single(item.column)))
                elif item.kind == "list":
                    self._count_lists(item, rows.chunk)
            self._check_memory()
        for name, count in self.long_cells.items():
            if count:
                most = self.settings.max_length
                self.columns[name].reason += f"; {count:,} long cells keep their last {most} (--max-length)"

    def _check_memory(self) -> None:
        budget, held = self.settings.memory, sum(tally.nbytes for tally in self.tallies.values())
        on_host = self.settings.device == "cpu" or not torch.cuda.is_available()
        if budget and on_host and 3 * held > budget:
            raise InputError(
                f"the columns' distinct values already take {megabytes(held)}, too much for a --memory of"
                f" {megabytes(budget)}. Raise it, lower --max-values, or --drop a column with many values."
            )

    def _count_ids(self, item: Field, ids: pa.Array) -> None:
        self.tallies[self.owner[item.name]].add(ids)
        self.blanks[item.name] += ids.null_count
        item.slots = max(item.slots, 1)

    def _count_lists(self, item: Field, chunk: Chunk) -> None:
        most = self.settings.max_length
        ids, rows, places = cells.tokens(chunk.listed(item.column), self.columns[item.column].form, most + 1)
        lengths = np.bincount(rows, minlength=len(chunk))
        ids = ids.filter((lengths[rows] <= most) | (places > 0))
        self._count_ids(item, pa.concat_arrays([ids, pa.nulls(int((lengths == 0).sum()), pa.string())]))
        self.long_cells[item.column] += int((lengths > most).sum())
        item.slots = max(item.slots, min(int(lengths.max()), most))

    def _count_numbers(self, chunk: Chunk) -> None:
        numbers = read_allowing_words(chunk, self.numbers, self.columns)
        finite = np.isfinite(numbers)
        self.low = np.minimum(self.low, numbers.min(axis=1, where=finite, initial=np.inf))
        self.high = np.maximum(self.high, numbers.max(axis=1, where=finite, initial=-np.inf))
        for item, values, blanks in zip(self.numbers, numbers, np.isnan(numbers).sum(axis=1), strict=True):
            self.blanks[item.name] += int(blanks)
            if item.name in self.counted:
                self.tallies[self.owner[item.name]].add(pa.array(values + np.float32(0), from_pandas=True))

    def encoder(self, sample: Chunk) -> Encoder:
        """Drop what cannot help, and give each other field its vocabulary and scale."""
        counted = {name: tally.result() for name, tally in self.tallies.items()}
        sampled = read_numbers(sample, self.numbers, self.columns)
        for item, values, low, high in zip(self.numbers, sampled, self.low, self.high, strict=True):
            if item.kind in ("number", "day") and low < high:
                _scale(item, values[np.isfinite(values)], low, high, self.settings.scaling)
                item.curve = self.embed_numbers
            elif low == high and self.blanks[item.name] and item.name not in self.counted:
                below = low - max(abs(low), 1)  # a flag that is set or blank: the blank stands below it
                item.knots, item.levels, item.median = [below, low], [0.0, 1.0], below
        kept: list[Field] = []
        vocabularies: dict[str, Vocabulary] = {}
        faults = {}
        for item in self.fields:
            item.blank_share = self.blanks[item.name] / self.rows
            owner = self.owner[item.name]
            if fault := self._fault(item, counted.get(owner)):
                faults[item.column] = fault
                continue
            kept.append(item)
            if owner in counted and (vocabulary := self._vocabulary(item, *counted[owner])):
                vocabularies.setdefault(owner, vocabulary)
                item.vocabulary, item.slots = list(vocabularies).index(owner), max(item.slots, 1)
        for name in faults.keys() - {item.column for item in kept}:
            self.columns[name] = Column(name, "dropped", faults[name])
        if not kept:
            reasons = listing(f"{c.name}: {c.reason}" for c in self.columns.values() if c.role == "dropped")
            raise InputError(f"no column is left to learn from: {reasons}. Check the data and --drop.")
        return Encoder(list(self.columns.values()), kept, list(vocabularies.values()))

    def _fault(self, item: Field, counted: tuple[pa.Array, np.ndarray] | None) -> str | None:
        """Why a field is of no use, if it is."""
        forced = self.columns[item.column].forced
        if item.blank_share > self.settings.max_missing:
            return f"blank in {item.blank_share:.0%} of rows (--max-missing)"
        if item.blank_share == 1:
            return "always blank"
        if not item.knots and (counted is None or (len(counted[0]) < 2 and not self._capped(item))):
            return "constant"
        if counted and item.kind in ("id", "list") and not forced:
            values, counts = counted
            filled = self.tallies[item.name].total - self.blanks[item.name]
            repeated = counts[(counts > 1) & cells.mask(values.is_valid())].sum()
            if repeated < 0.02 * filled and item.blank_share < 0.01:
                return "a different value in nearly every row"
        return None

    def _capped(self, item: Field) -> bool:
        return self.tallies[self.owner[item.name]].capped

    def _vocabulary(self, item: Field, values: pa.Array, counts: np.ndarray) -> Vocabulary | None:
        embedded = int((counts >= least_count(item, self.settings)).sum())
        # Whole numbers may be ids that no name gives away, so they may be more varied.
        whole = all(knot.is_integer() for knot in item.knots)
        if item.knots and len(values) > self.rows * (2 / 3 if whole else 1 / 3):
            # A number that seldom repeats is no id, but its common values, such as 0 or a blank, may matter.
            return Vocabulary(values[:embedded], counts[:embedded], embedded) if embedded else None
        total = self.tallies[self.owner[item.name]].total
        item.unknown_share = float(1 - counts[counts > 1].sum() / total)
        if self._capped(item):
            self.columns[item.column].reason += f"; capped at {len(values):,} values (--max-values)"
        if not self.settings.counters:
            item.unknown_share = max(item.unknown_share, float(1 - counts[:embedded].sum() / total))
            values, counts = values[:embedded], counts[:embedded]
        return Vocabulary(values, counts, embedded)


def read_allowing_words(chunk: Chunk, fields: list[Field], columns: dict[str, Column]) -> np.ndarray:
    """`read_numbers`, after noting that a few words in a numeric column stand for blanks."""
    try:
        return read_numbers(chunk, fields, columns)
    except InputError:
        for column in (columns[item.column] for item in fields if item.kind == "number"):
            _learn_words(chunk, column)
        return read_numbers(chunk, fields, columns)


def _learn_words(chunk: Chunk, column: Column) -> None:
    _, bad = cells.numbers(chunk.single(column.name), chunk.decimal_comma)
    for index, word in zip(bad, cells.canonical(chunk[column.name].take(bad)).to_pylist(), strict=True):
        if word in column.words:
            continue
        if len(column.words) == MAX_WORDS or column.forced or any(map(str.isdigit, word)):
            remedy = "Mend it, leave the cell blank, or take the column as --categorical."
            raise chunk.error(column.name, index, f"is not a number. {remedy}")
        column.words.append(word)
        logger.warning(str(chunk.error(column.name, index, "is not a number, and is read as a blank.")))


def _scale(item: Field, sampled: np.ndarray, low: float, high: float, scaling: str) -> None:
    """Give a number its knots, at quantiles of the sample, and the level that each scales to."""
    ordered = np.sort(np.concatenate([sampled, [low, high]]))
    knots = np.unique(np.quantile(ordered, np.linspace(0, 1, KNOTS), method="nearest"))
    if scaling == "minmax":
        levels = (knots - low) / (high - low)
    else:
        ranks = np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")
        levels = np.array(
            [NormalDist().inv_cdf(share) for share in (ranks / 2 / len(ordered)).clip(0.003, 0.997)]
        )
    item.knots, item.levels, item.median = knots.tolist(), levels.tolist(), float(np.median(ordered))
