"""Reads the labels and the row weights, and turns them into what the loss takes.

Every label is learned by the same weighted log loss. A number y counts as y / scale clicks beside one
non-click, so the odds that the network learns are the mean of y / scale, whatever its distribution.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import listing
from lowcross.features.position import Positions
from lowcross.network.spec import NetworkSpec
from lowcross.schema.layout import RowLayout
from lowcross.schema.settings import ResolvedSettings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, folded
from lowcross.tables.header import find_column

# Pairs that need no --positive, the click first.
USUAL_PAIRS = [("1", "0"), ("1", "-1"), ("true", "false"), ("yes", "no"), ("是", "否")]
LARGEST_VALUE = 1e30
TAKEN = "was_taken"  # the label of a model that learned from positives alone. A row that lacks it has a 1.


def spellings(values: pa.Array) -> pa.Array:
    """Labels in the one spelling by which they are compared."""
    return pc.utf8_ltrim(pc.utf8_lower(cells.canonical(values)), "+")


@dataclass(frozen=True)
class Label:
    """A column with two values, of which the `positive` one is a click, or else a column of numbers."""

    column: str
    positive: str = ""
    negative: str = ""
    given: str | None = None  # the label without which this one cannot happen
    blank_unless_given: bool = False  # whether the log leaves it blank where it could not happen
    lenient: bool = False  # whether a row that contradicts `given` only teaches it nothing
    low: float = 0.0  # This is taken off a number, before it is divided by the scale.
    scale: float = 1.0

    @property
    def numeric(self) -> bool:
        return not self.positive

    def is_named(self, name: str) -> bool:
        """Whether this is its column, in any letter case."""
        return folded(self.column) == folded(name)

    def same_outcome(self, other: "Label") -> bool:
        """Whether both count the same rows as clicks."""
        ours, theirs = ((label.positive, label.negative) for label in (self, other))
        return self.is_named(other.column) and (ours == theirs or {ours, theirs} <= set(USUAL_PAIRS))

    def read(self, chunk: Chunk) -> np.ndarray:
        """The number, or 1 for a click and 0 for none.

        A blank is NaN. One usual pair stands for any other.
        """
        if self.numeric:
            numbers = chunk.numbers(self.column, "A label with more than two values must hold numbers.")
            if len(bad := np.flatnonzero(np.abs(numbers) > LARGEST_VALUE)):
                raise chunk.error(
                    self.column, bad[0], "is too large for a label. Mend it, or leave it blank."
                )
            return numbers.astype(np.float32)
        if (self.positive, self.negative) == ("1", "0") and pa.types.is_integer(chunk[self.column].type):
            numbers = chunk.parsed(self.column)[0]
            if not ((numbers < 0) | (numbers > 1)).any():  # The usual column needs no look at its spelling.
                return numbers.astype(np.float32)
        pair = tuple(spellings(pa.array([self.positive, self.negative])).to_pylist())
        pairs = USUAL_PAIRS if pair in USUAL_PAIRS else [pair]
        distinct = cells.text(chunk.single(self.column)).dictionary_encode(null_encoding="encode")
        written, places = spellings(distinct.dictionary), distinct.indices.to_numpy()
        clicks, others = (cells.mask(pc.is_in(written, pa.array(side))) for side in zip(*pairs, strict=True))
        if (bad := ~clicks & ~others & cells.mask(written.is_valid())).any():
            raise chunk.error(
                self.column, bad[places].argmax(), f"is neither of the label's values, {listing(pair)}."
            )
        return np.asarray(np.where(clicks | others, clicks, np.nan).astype(np.float32)[places])


@dataclass(frozen=True)
class Labels:
    """What a model predicts, how much each row counts, and where its item was shown."""

    items: tuple[Label, ...]
    weight: str | None = None
    positions: Positions | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Label:
        return self.items[index]

    @cached_property
    def columns(self) -> list[str]:
        """The labels' columns."""
        return [label.column for label in self.items]

    @cached_property
    def conditions(self) -> list[list[int]]:
        """For each label, the one that it is given, then the one which that is given, and so on."""
        chains: list[list[int]] = [[] for _ in self.items]
        for label, chain in zip(self.items, chains, strict=True):
            while label.given is not None:
                chain.append(self.columns.index(label.given))
                if len(chain) >= len(self):
                    raise ValueError("the labels are given each other")
                label = self.items[chain[-1]]
        return chains

    @property
    def plain(self) -> bool:
        """Whether there is just one label, with two values."""
        return len(self) == 1 and not self.items[0].numeric

    def network(self, settings: ResolvedSettings, layout: RowLayout) -> NetworkSpec:
        """The network that predicts these labels from such rows."""
        return NetworkSpec(settings, layout, len(self), len(self.positions or ()))

    def index(self, name: str | None, option: str = "--label") -> int:
        """The place of the label that the user named, or else of the first."""
        return (
            self.columns.index(find_column(name, self.columns, "the list of labels", f" for {option}"))
            if name
            else 0
        )

    def same_outcomes(self, other: "Labels") -> bool:
        """Whether what was counted for one holds for the other."""
        return len(self) == len(other) and all(map(Label.same_outcome, self.items, other.items))

    def read(self, chunk: Chunk) -> np.ndarray:
        """(rows, labels), with NaN for a blank and for a label that the chunk lacks."""
        values = np.full((len(chunk), len(self)), np.nan, np.float32)
        for index, label in enumerate(self.items):
            if label.column in chunk.columns:
                values[:, index] = label.read(chunk)
        for index, label in enumerate(self.items):
            for condition in self.conditions[index]:
                impossible = values[:, condition] == 0
                bad = np.flatnonzero(impossible & (np.abs(values[:, index]) > 0))
                if len(bad) and not label.lenient:
                    raise chunk.error(
                        label.column,
                        bad[0],
                        f"contradicts --given, since {self.columns[condition]!r} did not happen in that row."
                        f" Of the first {chunk.rows[-1]:,} rows, {len(bad):,} are like this. If it can happen"
                        " alone, leave out --given. Otherwise check that the later label stands on the left,"
                        " or train with --skip-bad-rows to learn it from the other rows alone.",
                    )
                if label.blank_unless_given and label.column in chunk.columns:
                    values[impossible, index] = 0
        return values

    def targets(self, values: np.ndarray, negative_rate: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """For each row and label, the share of clicks that it stands for, and for how many rows.

        A label that is given another learns only from the rows where that one happened.
        """
        masses, shares = (~np.isnan(values)).astype(np.float32), np.nan_to_num(values)
        for index, label in enumerate(self.items):
            if label.numeric:
                clicks = ((shares[:, index] - label.low) / label.scale).clip(min=0)
                shares[:, index] = clicks / (1 + clicks)
                masses[:, index] *= 1 + clicks
            if label.given:
                masses[:, index] *= values[:, self.conditions[index][0]] == 1
        if negative_rate < 1:  # The first label's logit is corrected afterwards, and the others' cannot be.
            masses[values[:, 0] == 0, 1:] /= np.float32(negative_rate)
        return shares, masses

    def clicks(self, values: np.ndarray) -> np.ndarray:
        """The labels as the live features count them: from 0 to 1, or NaN where nothing is learned."""
        shares, masses = self.targets(values)
        # An outcome that comes late is sent without its condition, which was counted before.
        return np.where((masses > 0) | (values > 0), shares, np.nan)

    def weights(self, chunk: Chunk) -> np.ndarray:
        """Each row's weight: 1 where the chunk has no weight column."""
        if self.weight is None or self.weight not in chunk.columns:
            return np.ones(len(chunk), np.float32)
        weights = chunk.numbers(self.weight, "Give every row a weight.")
        if len(bad := np.flatnonzero(~((weights >= 0) & (weights < LARGEST_VALUE)))):
            raise chunk.error(self.weight, bad[0], "is not a weight. Give every row a number of 0 or more.")
        return weights.astype(np.float32)


def is_labelled(values: np.ndarray) -> np.ndarray:
    """The rows that have any label."""
    return np.asarray(~np.isnan(values).all(axis=1))
