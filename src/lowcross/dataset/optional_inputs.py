"""Keeps comparisons within requests, showings and likenesses only where the validation rows support them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.live_walk import Walk
from lowcross.dataset.pairs import first_label
from lowcross.dataset.sampling import sample_rows
from lowcross.dataset.split import VALID
from lowcross.dataset.support import Rows, supported
from lowcross.features.comparison import ALONE, Comparison
from lowcross.features.encoder import Encoder
from lowcross.live.spec import HISTORY
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.requests import is_session_id
from lowcross.threads import parallel_map

_COMPARISON = ""  # its name among the optional inputs, which no column has
_MOST_FIELDS, _LARGEST_REQUEST = 128, 500
_MOST_LIKENESSES = 4  # Each costs a millisecond or two in a request of 500 candidates.
_MOST_INPUTS = 600  # of the regression that judges them


def has_requests(log: ClickLog, sample: LabelledBatch) -> bool:
    """Whether rows may be set beside the others of their request, and most have such others."""
    settings = log.settings
    # Where non-clicks were sampled, a request's size and its showings tell of its labels. So do the later
    # rows of a session, which only their times can set apart.
    is_session = not settings.request and any(map(is_session_id, log.pipeline.request))
    spans_time = not log.pipeline.moment if log.clock else is_session
    if not settings.request_features or settings.negative_rate < 1 or log.request_leak or spans_time:
        return False
    sizes = _sizes(sample)
    return bool(sizes[sizes > 1].sum() > len(sample) / 4)


def _sizes(sample: LabelledBatch) -> np.ndarray:
    return np.unique(sample.requests[sample.requests != ALONE], return_counts=True)[1]


def choose_optional_inputs(
    log: ClickLog,
    pipeline: Pipeline,
    walk: Walk | None,
    sample: LabelledBatch,
    values: np.ndarray,
    compares: bool,
) -> tuple[Pipeline, Walk | None]:
    """The pipeline and the walk with those inputs that help.

    `values` are those of the encoded sample, and `compares` is what `has_requests` gave.
    """
    # A likeness needs its attribute and its list, which may have proved useless as features.
    encoder = pipeline.encoder
    readable = {*encoder.inputs, HISTORY}
    likenesses = [x.column for x in pipeline.content.likenesses if readable >= {x.column, *x.needs}]
    unreadable = {x.column for x in pipeline.content.likenesses}.difference(likenesses)
    values = values[:, np.flatnonzero([item.column not in unreadable for item in encoder.layout.scaled])]
    encoder = _without(encoder, unreadable, None)
    if compares:
        encoder = _without(encoder, (), _comparison(encoder, sample, values, len(log.labels)))
    pipeline = replace(pipeline, content=pipeline.content.keeping(likenesses), encoder=encoder)
    shown = pipeline.live.shown_columns if pipeline.live else []
    if (likenesses or compares) and log.split.sizes[VALID]:
        measured = replace(log, everything_trains=False)
        valid = sample_rows(measured, pipeline, encoder.inputs, VALID, walk and walk.timeline)
        trains = ~np.isin(sample.places, valid.places)
        train, held_out = parallel_map(
            lambda make: make(),
            [
                lambda: _rows(log, encoder, sample.select(trains), values[trains]),
                lambda: _rows(log, encoder, valid, encoder.encode(valid.chunk).values),
            ],
        )
        # Showings tell most in their comparison, so the two stay or go together.
        optional = {name: [name] for name in reversed(likenesses)} | (
            {_COMPARISON: shown} if compares else {}
        )
        encoder = _keep_supported(encoder, optional, train, held_out)
    content = pipeline.content.keeping(encoder.inputs)
    if walk:
        reads_history = bool(log.settings.history) or any(likeness.user for likeness in content.likenesses)
        walk = walk.keeping(any(name in encoder.features for name in shown), reads_history)
    live = walk and walk.live.spec
    return replace(pipeline, live=live, content=content, encoder=encoder), walk


def _comparison(encoder: Encoder, sample: LabelledBatch, values: np.ndarray, labels: int) -> Comparison:
    """Compare the numbers that often differ between the rows of one request."""
    order = np.argsort(sample.requests, kind="stable")
    together = (np.diff(sample.requests[order]) == 0) & (sample.requests[order][1:] != ALONE)
    differing = (np.diff(values[order], axis=0) != 0)[together].mean(axis=0)
    chosen = np.sort(np.argsort(-differing, kind="stable")[:_MOST_FIELDS])
    # A component of a vector has no order in which more is better.
    fields = [encoder.layout.scaled[place] for place in chosen if differing[place] > 0.02]
    sizes = _sizes(sample)
    largest = int(min(sizes.max(), 2 * np.quantile(sizes[sizes > 1], 0.99), _LARGEST_REQUEST))
    smallest = 1 if (sizes == 1).sum() > 0.02 * len(sample) else 2
    return Comparison(
        [item.name for item in fields if not item.kind.isdigit()], smallest, largest, [0.0] * labels
    )


def _rows(log: ClickLog, encoder: Encoder, batch: LabelledBatch, values: np.ndarray) -> Rows:
    """The scaled numbers among some rows' values, then their comparisons; and their first label."""
    inputs = np.zeros((len(batch), encoder.layout.comparison_columns.stop), np.float32)
    inputs[:, encoder.layout.scaled_columns] = values[:, encoder.layout.scaled_columns]
    encoder.compare(inputs, batch.requests)
    return inputs, first_label(log.labels.clicks(batch.labels))


def _keep_supported(encoder: Encoder, optional: dict[str, list[str]], train: Rows, valid: Rows) -> Encoder:
    """The encoder without the comparison and the `optional` groups of columns that validation rows reject."""
    layout, comparison = encoder.layout, encoder.comparison
    owners = [item.column for item in layout.scaled]
    if comparison:
        compared = [owners[place] for place in encoder.compared_columns]
        owners += [*compared, *compared, _COMPARISON, _COMPARISON]
    groups = {name: np.isin(owners, columns) for name, columns in optional.items()}
    if comparison:
        groups[_COMPARISON] |= np.arange(len(owners)) >= len(layout.scaled)
    # Of a very wide table, the regression takes all optional inputs and only the first of the others.
    used = np.any(list(groups.values()), axis=0) | (np.arange(len(owners)) < _MOST_INPUTS)
    if not used.all():
        train, valid = ((inputs[:, used], labels) for inputs, labels in (train, valid))
    kept = supported(train, valid, {name: marks[used] for name, marks in groups.items()})
    surplus = [name for name in kept if name != _COMPARISON][_MOST_LIKENESSES:]
    kept = [name for name in kept if name not in surplus]
    rejected = {column for name, columns in optional.items() if name not in kept for column in columns}
    return _without(encoder, rejected, comparison if _COMPARISON in kept else None)


def _without(encoder: Encoder, columns: Collection[str], comparison: Comparison | None) -> Encoder:
    if not columns and comparison is encoder.comparison:
        return encoder
    if comparison:
        gone = {item.name for item in encoder.fields if item.column in columns}
        comparison = replace(comparison, fields=[name for name in comparison.fields if name not in gone])
    kept = [column for name, column in encoder.columns.items() if name not in columns]
    return Encoder(kept, encoder.vocabularies, comparison=comparison, index=encoder.index)
