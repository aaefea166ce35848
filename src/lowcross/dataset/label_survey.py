"""Finds the labels' columns, and learns from their values what kind of label each is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.features.label import LARGEST_VALUE, USUAL_PAIRS, Label, spellings
from lowcross.progress import logger
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.tables.header import Header, find_column

MOST_LABELS = 32
_MOST_VALUES = 100  # of a label that are told apart


def _listed_columns(written: str, header: Header, option: str) -> list[str]:
    """The columns in a list with commas. A column whose own name holds a comma wins."""
    pieces, columns = written.split(",") if written else [], []
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if header.has(",".join(pieces[:n]))), 1)
        columns.append(header.find(",".join(pieces[:count]), f" for {option}"))
        pieces = pieces[count:]
    return columns


def label_columns(header: Header, settings: Settings) -> list[str]:
    """The columns that --label and --value-label name."""
    if settings.label.count(",") > 10 * MOST_LABELS:
        raise InputError(f"there may be at most {MOST_LABELS} labels.")
    named = _listed_columns(settings.label, header, "--label")
    columns = list(
        dict.fromkeys([*named, *_listed_columns(",".join(settings.value_label), header, "--value-label")])
    )
    if len(set(named)) < len(named) or len(columns) > MOST_LABELS:
        raise InputError(f"--label must name different columns, and at most {MOST_LABELS}.")
    return columns


def _spelled(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells of a label in their one spelling, and each cell's place among them."""
    distinct = cells.text(values).dictionary_encode(null_encoding="encode")
    return spellings(distinct.dictionary), distinct.indices.to_numpy()


class LabelSurvey:
    """Takes every chunk of a log, and then gives its `labels`.

    A label that is `known` from an earlier model keeps its kind, since a short log may show few of its
    values.
    """

    def __init__(self, header: Header, settings: Settings, known: Sequence[Label] = ()) -> None:
        self.settings, self.columns = settings, label_columns(header, settings)
        self.numeric = _listed_columns(",".join(settings.value_label), header, "--value-label")
        self._known = {name: label for label in known for name in self.columns if label.is_named(name)}
        self.given = self._conditions(settings.given)
        self._seen = {name: Counter[str]() for name in self.columns}  # the rows of each of the first values
        self._first_places: dict[tuple[str, str], str] = {}  # of each label's values
        self._ranges = dict.fromkeys(self.columns, (np.inf, -np.inf))
        self._sums = {name: np.zeros(3) for name in self.columns}  # of 1, y and y squared
        self._earlier = dict.fromkeys(self.columns[1:], self.columns[0]) | self.given
        # Some values of the earlier label, in the rows that have the later one.
        self._filled_beside: dict[str, set[str]] = {name: set() for name in self._earlier}

    def _conditions(self, pairs: Sequence[str]) -> dict[str, str]:
        given: dict[str, str] = {}
        for pair in pairs:
            later, earlier = (
                find_column(name, self.columns, "--label", " for --given") for name in pair.split("=")
            )
            if given.setdefault(later, earlier) != earlier:
                raise InputError(f"--given names two conditions for {later!r}. Keep the nearer one.")
        try:
            TopologicalSorter({later: [earlier] for later, earlier in given.items()}).prepare()
        except CycleError as error:
            circle = " → ".join(error.args[1])
            raise InputError(f"--given is circular: {circle}. Write each as LATER=EARLIER.") from None
        return given

    def labelled(self, chunk: Chunk) -> np.ndarray:
        """Which rows have a label."""
        spelled = (_spelled(chunk.single(name)) for name in self.columns)
        return np.any([cells.mask(written.is_valid())[places] for written, places in spelled], axis=0)

    def add(self, chunk: Chunk) -> np.ndarray:
        """Take more rows. Returns which of them have a label."""
        filled = {}
        for name, seen in self._seen.items():
            written, places = _spelled(chunk.single(name))
            filled[name] = cells.mask(written.is_valid())[places]
            for code, value in enumerate(
                written[:_MOST_VALUES].to_pylist() if len(seen) < _MOST_VALUES else ()
            ):
                if value is not None:
                    seen[value] += int((places == code).sum())
                    self._first_places.setdefault((name, value), chunk.place(int((places == code).argmax())))
            if len(self.columns) > 1 or self.numeric:
                self._add_numbers(name, chunk)
            elif len(seen) > 2 and not self._known:
                self.labels()  # It says what is wrong, without waiting for the rest of the log.
        for later, earlier in self._earlier.items():
            beside = spellings(chunk[earlier].filter(filled[later]).unique())
            self._filled_beside[later].update(beside.drop_null()[:3].to_pylist())
        return np.any(list(filled.values()), axis=0)

    def _add_numbers(self, name: str, chunk: Chunk) -> None:
        numbers, (low, high) = cells.numbers(chunk[name], chunk.decimal_comma)[0], self._ranges[name]
        numbers = numbers[np.abs(numbers) <= LARGEST_VALUE]
        self._ranges[name] = numbers.min(initial=low), numbers.max(initial=high)
        self._sums[name] += len(numbers), numbers.sum(), numbers @ numbers

    def labels(self) -> tuple[Label, ...]:
        """Each label, in order."""
        several, positive = len(self.columns) > 1, self.settings.positive
        click = positive and spellings(pa.array([positive]))[0].as_py()
        labels = {}
        for name, seen in self._seen.items():
            known = self._known.get(name)
            if name not in self.numeric and not (known and known.numeric):
                self._refuse_strays(name)
            if known and (
                known.numeric or (len(seen) < 2 and seen.keys() <= {known.positive, known.negative})
            ):
                labels[name] = replace(known, column=name)
            elif name in self.numeric or (several and len(seen) > 2):
                labels[name] = self._numeric(name)
            else:
                labels[name] = _two_valued(name, sorted(seen), click)
        if positive is not None and not any(label.positive == click for label in labels.values()):
            name = self.columns[0]
            raise InputError(
                f"--positive {positive!r} is not a value of {name!r}: {listing(sorted(self._seen[name]))}."
            )
        for later, earlier in self.given.items():
            if labels[earlier].numeric:
                raise InputError(
                    f"--given {later}={earlier} needs a label with two values on its right side."
                )
            blank = labels[earlier].negative not in self._filled_beside[later]
            labels[later] = replace(
                labels[later], given=earlier, blank_unless_given=blank, lenient=self.settings.skip_bad_rows
            )
        for name, first in self._earlier.items():
            if name not in self.given and self._filled_beside[name] == {labels[first].positive}:
                logger.warning(
                    f"{name!r} is filled only where {first!r} happened, so it is predicted as if that always"
                    f" did. If a blank means none, write 0. Otherwise pass --given {name}={first}."
                )
        if self.settings.negative_rate < 1 and labels[self.columns[0]].numeric:
            raise InputError("--negative-rate speaks of the first label, which must then have two values.")
        return tuple(labels.values())

    def _refuse_strays(self, name: str) -> None:
        """A few odd cells must not turn clicks into a number, least of all those of the first label."""
        if not 2 < len(self._seen[name]) < _MOST_VALUES:
            return
        (usual, _), (rarer, rows), *strays = self._seen[name].most_common()
        odd = sum(count for _, count in strays)
        if rows >= 10 and odd <= max(rows / (4 if name == self.columns[0] else 25), 1):
            value = strays[0][0]
            raise InputError(
                f"{self._first_places[name, value]}, column {name!r}: the label must have two values, and"
                f" {value!r} is neither {usual!r} nor {rarer!r}. Mend the {odd:,} such cell{'s' * (odd > 1)}"
                f" or, to predict a number, pass --value-label {name}."
            )

    def _numeric(self, name: str) -> Label:
        (low, high), (count, total, squares) = self._ranges[name], self._sums[name]
        if not low < high:
            raise InputError(
                f"the label {name!r} has {listing(sorted(self._seen[name])) or 'no values'}. It must have two"
                " values, or else numbers that vary. Check --label, or mend those rows."
            )
        low = min(low, 0.0) if name in self.given else low
        # With this scale a number varies about as much as a click of the same mean, so both learn alike.
        scale = (squares - 2 * low * total + count * low**2) / (total - count * low)
        return Label(name, low=float(low), scale=float(np.clip(scale, (high - low) / count, high - low)))


def _two_valued(column: str, values: list[str], click: str | None) -> Label:
    if len(values) != 2:
        held = f"has only {listing(values)}" if len(values) == 1 else f"has {listing(values) or 'none'}"
        numbers = len(values) > 2 and not len(cells.numbers(pa.array(values))[1])
        hint = f" To predict a number, pass --value-label {column}." if numbers else ""
        hint += " If a blank means no, write 0 in its place." if len(values) == 1 else ""
        raise InputError(
            f"the label {column!r} must have two values, and {held}. Check --label, or mend those rows.{hint}"
        )
    if click not in values:
        usual = [pair[0] for pair in USUAL_PAIRS if set(pair) == set(values)]
        if not usual:
            problem = (
                f"--positive {click!r} is not a value of {column!r}:"
                if click
                else f"the label {column!r} has the values"
            )
            raise InputError(
                f"{problem} {listing(values)}. Say which is a click, as in --positive {values[1]}."
            )
        click = usual[0]
    assert click is not None
    return Label(column, click, values[values[0] == click])
