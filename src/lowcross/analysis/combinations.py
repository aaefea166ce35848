"""For a pair of columns, the combinations of values that raise and lower the click rate most."""

from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from lowcross.features.encoder import Encoder
from lowcross.schema.layout import Field
from lowcross.scoring.metrics import Scored

LEAST_ROWS, SHOWN = 20, 3
_MOST_VALUES, _MOST_CODES, _BINS, _LIST_SLOTS = 300, 40, 5, 6


class _Levels(NamedTuple):
    """A field's values or ranges. `places` is (rows, slots), with -1 for a value that is not listed."""

    places: np.ndarray
    names: list[str]


def _levels(item: Field, encoder: Encoder, codes: np.ndarray, values: np.ndarray) -> _Levels:
    def name(value: Any) -> str:
        return "(blank)" if value is None else encoder.features[item.column].value_name(item, value)

    # A few whole numbers may be codes without any order, which ranges would mix up.
    few = item.slots and len(encoder.vocabulary(item).values) <= _MOST_CODES
    if not item.knots or (few and all(knot.is_integer() for knot in item.knots)):
        ours = codes[:, encoder.layout.slots(item)[:_LIST_SLOTS]]
        common = encoder.vocabulary(item).values[:_MOST_VALUES].to_pylist()
        return _Levels(np.where((ours > 0) & (ours <= len(common)), ours - 1, -1), [name(v) for v in common])
    levels = np.array(item.levels, np.float32)
    scaled = values[:, encoder.layout.value_columns(item)[0]]
    if len(levels) <= 2 * _BINS and np.isin(scaled, levels).all():  # a few distinct numbers
        index, names = np.searchsorted(levels, scaled), [name(knot) for knot in item.knots]
    else:
        cuts = np.unique(
            np.searchsorted(levels, np.quantile(scaled, np.arange(1, _BINS) / _BINS)).clip(0, len(levels) - 2)
        )
        edges = [name(item.knots[cut]) for cut in cuts]
        index = np.searchsorted(levels[cuts], scaled)
        names = [f"≤ {edges[0]}", *(f"({low}, {high}]" for low, high in pairwise(edges)), f"> {edges[-1]}"]
    if item.slots:
        index = np.where(encoder.is_blank(codes, item), len(names), index)
    return _Levels(index[:, None], [*names, "(blank)"])


def _cells(first: _Levels, second: _Levels, rows: Scored) -> list[dict[str, Any]]:
    """Each well-supported combination, with how far its logits lie from the two values' separate effects."""
    a, b = (index.ravel() for index in np.broadcast_arrays(first.places[:, :, None], second.places[:, None]))
    listed = (a >= 0) & (b >= 0)
    rows = rows.select(np.flatnonzero(listed) // (len(a) // len(rows.logits)))
    a, b, rest = a[listed], b[listed], rows.logits.astype(np.float64)
    for side in (a, b) * 4:
        rest -= (np.bincount(side, rest) / np.bincount(side).clip(min=1))[side]
    keys, cell, support = np.unique(a * len(second.names) + b, return_inverse=True, return_counts=True)
    # Each effect is shrunk, so that a few rows do not win by luck.
    effects = np.bincount(cell, rest) / (support + LEAST_ROWS)
    weight, clicks, scores = (
        np.bincount(cell, rows.weights * x) for x in (1, rows.labels, rows.predictions())
    )
    return [
        {
            "values": [first.names[key // len(second.names)], second.names[key % len(second.names)]],
            "effect": float(effects[index]),
            "rows": int(support[index]),
            "mean_score": float(scores[index] / weight[index]),
            "click_rate": None if np.isnan(clicks[index]) else float(clicks[index] / weight[index]),
        }
        for index, key in enumerate(keys)
        if support[index] >= LEAST_ROWS and weight[index] > 0
    ]


def top_combinations(
    pair: tuple[str, str], encoder: Encoder, codes: np.ndarray, values: np.ndarray, rows: Scored
) -> dict[str, list[dict[str, Any]]]:
    """The combinations that raise the logit most, and those that lower it most. Labels may be NaN."""
    sides = [
        [_levels(item, encoder, codes, values) for item in encoder.features[name].fields] for name in pair
    ]
    cells = sorted(
        (cell for first, second in product(*sides) for cell in _cells(first, second, rows)),
        key=lambda cell: -cell["effect"],
    )
    return {
        "raise": [cell for cell in cells[:SHOWN] if cell["effect"] > 0],
        "lower": [cell for cell in cells[::-1][:SHOWN] if cell["effect"] < 0],
    }
