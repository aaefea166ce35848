"""From raw columns to x0 inside an ONNX graph: the twin of the encoder and the embeddings."""

import re

import numpy as np

from lowcross.data.cells import BLANKS
from lowcross.data.counters import Counters
from lowcross.data.encoder import EMPTY, KNOTS, Encoder, Field
from lowcross.deploy.graph import Graph, Value, join
from lowcross.deploy.onnx_times import time_parts
from lowcross.nn.embeddings import Embeddings

_BLANK = r"(?i)\s*(" + "|".join(map(re.escape, BLANKS)) + r")\s*"


def input_types(encoder: Encoder) -> dict[str, type]:
    """What each input holds."""
    return {name: np.float32 if encoder.columns[name].role == "numeric" else str for name in encoder.inputs}


class InputGraph:
    """Builds `x0`. `unreadable` marks, for each time column, the rows whose cell is not a time."""

    def __init__(self, graph: Graph, encoder: Encoder, embeddings: Embeddings) -> None:
        self.graph, self.encoder = graph, encoder
        self.table = graph.constant(embeddings.table.detach().numpy(), np.float32)
        raw = {name: graph.input(name, dtype) for name, dtype in input_types(encoder).items()}
        timed = {
            name: time_parts(raw[name], encoder.columns[name].form, raw[name].matches(_BLANK))
            for name in raw
            if encoder.columns[name].role == "time"
        }
        self.unreadable = [rows for _, rows in timed.values()]
        cells = {
            f.name: timed[f.column][0][f.kind] if f.column in timed else raw[f.column] for f in encoder.fields
        }
        codes = {
            f.name: self._codes(f, cells[f.name]) for f in encoder.embedded if f.slots and f.kind != "list"
        }
        parts, curves = [], {}
        if encoder.scaled:
            numbers = join([cells[item.name].expand() for item in encoder.scaled])
            scaled, positions = self._interpolate(numbers)
            parts.append(scaled if embeddings.whitening is None else scaled @ embeddings.whitening.numpy())
            points = (
                _curve_points(
                    positions.columns([encoder.scaled.index(f) for f in encoder.curves]), embeddings
                )
                if encoder.curves
                else None
            )
            curves = {item.name: points.columns(index) for index, item in enumerate(encoder.curves) if points}
        if encoder.counters:
            by_slot = {encoder.first_slot[name]: value for name, value in codes.items()}
            parts.append(
                _counter_features(
                    join([by_slot[s].expand() for s in encoder.counters.slots]), encoder.counters
                )
            )
        for item in encoder.embedded:
            terms = [curves[item.name]] if item.curve else []
            if item.slots:
                terms.append(
                    self._pooled(item, cells[item.name])
                    if item.kind == "list"
                    else self._embed(item, codes[item.name])
                )
            parts.append(sum(terms[1:], terms[0]))
        self.x0 = join(parts)

    def _vocabulary(self, item: Field) -> tuple[dict, int]:
        """Each value's code, and the blank's."""
        vocabulary = self.encoder.vocabulary_at(self.encoder.first_slot[item.name])
        codes = {value: code for code, value in enumerate(vocabulary.values.to_pylist(), 1)}
        codes |= vocabulary.aliases()
        codes |= {
            spelling(word): codes[word]
            for word in ("true", "false")
            if word in codes
            for spelling in (str.title, str.upper)
        }
        return codes, codes.pop(None, 0)

    def _codes(self, item: Field, cells: Value) -> Value:
        codes, blank = self._vocabulary(item)
        if item.kind == "id":
            return cells.look_up(list(codes), list(codes.values())).unless(cells.matches(_BLANK), blank)
        missing = cells.op("IsNaN", dtype=bool)
        plain = cells.unless(missing | cells.op("Equal", 0, dtype=bool), 0)  # -0 is 0
        return plain.look_up(list(codes), list(codes.values())).unless(missing, blank)

    def _embed(self, item: Field, codes: Value) -> Value:
        slot = self.encoder.first_slot[item.name]
        rare = codes > self.encoder.vocabulary_at(slot).embedded
        return (codes.unless(rare, 0) + self.encoder.unknown_rows[slot]).pick(self.table)

    def _pooled(self, item: Field, cells: Value) -> Value:
        """The mean embedding of a list's last values, or the blank's if it has none."""
        known, blank = self._vocabulary(item)
        separator = self.encoder.columns[item.column].form
        tokens = (cells.unless(cells.matches(_BLANK), "") + separator).op("StringSplit", delimiter=separator)
        empty = tokens.matches(_BLANK)
        # Splitting at white space no times at all is the one way to trim.
        trimmed = tokens.unless(empty, "?").op("StringSplit", maxsplit=0).along("Gather", 0, axis=2)
        codes = trimmed.look_up(list(known), list(known.values())).unless(empty, EMPTY)
        filled = (codes > EMPTY).cast(np.float32)
        kept = filled.unless(filled.along("CumSum", 1, reverse=1) > item.slots, 0)
        count = kept.sum(1).expand()
        mean = (self._embed(item, codes.op("Max", 0)) * kept.expand()).sum(1) / count.op("Max", 1)
        return mean.unless(count < 1, self._embed(item, self.graph.constant([blank], np.int64)))

    def _interpolate(self, numbers: Value) -> tuple[Value, Value]:
        """Each number's scaled value and its position among its knots, both (rows, numbers)."""
        fields = self.encoder.scaled
        knots, levels = (
            np.array([np.pad(row, (0, KNOTS - len(row)), "edge") for row in rows], np.float32).astype(
                np.float64
            )
            for rows in ([f.knots for f in fields], [f.levels for f in fields])
        )
        x = numbers.unless(numbers.op("IsNaN", dtype=bool), [item.median for item in fields]).cast(np.float64)
        x = x.op("Max", knots[:, 0]).op("Min", knots[:, -1])
        flat_knots, flat_levels = (
            self.graph.constant(table.ravel(), np.float64) for table in (knots, levels)
        )
        low = first = self.graph.constant(KNOTS * np.arange(len(fields)), np.int64)
        for power in reversed(range((KNOTS - 2).bit_length())):  # a binary search for the last knot below x
            low = low + ((low + 2**power).pick(flat_knots) < x).cast(np.int64) * 2**power
        left, level = low.pick(flat_knots), low.pick(flat_levels)
        part = (x - left) / ((low + 1).pick(flat_knots) - left)
        scaled = level + part * ((low + 1).pick(flat_levels) - level)
        return scaled.cast(np.float32), ((low - first).cast(np.float64) + part).cast(np.float32)


def _curve_points(positions: Value, embeddings: Embeddings) -> Value:
    """(rows, curves, size)"""
    knots = embeddings.knots().detach().numpy()
    flat = positions.graph.constant(knots.reshape(-1, knots.shape[2]), np.float32)
    low = positions.op("Floor").op("Min", KNOTS - 2)
    row = low.cast(np.int64) + KNOTS * np.arange(len(knots))
    left = row.pick(flat)
    return left + (positions - low).expand() * ((row + 1).pick(flat) - left)


def _counter_features(codes: Value, counters: Counters) -> Value:
    entries = (codes + (np.cumsum(counters.sizes) - counters.sizes)).unless(codes < 1, 0)
    if len(counters.pairs):
        keys = entries.columns(counters.pairs[:, 0]) * 2**32 + entries.columns(counters.pairs[:, 1])
        entries = join([entries, keys.look_up(counters.pair_keys, counters.pair_entries(counters.pair_keys))])
    return entries.pick(counters.describe(counters.counts)).op("Flatten", axis=1)
