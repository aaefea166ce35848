"""Grows an earlier model for a new log: its vocabularies gain values, and old ones keep what they learned."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.arrays import Arrays
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.fit import Fitted, least_count
from lowcross.dataset.fit_content import encode_texts
from lowcross.dataset.live_walk import walk_log
from lowcross.dataset.positives import CandidateLog
from lowcross.dataset.statistics import Statistics
from lowcross.errors import InputError, listing
from lowcross.features.counters import Counters, new_salts
from lowcross.features.encoder import Encoder
from lowcross.features.kinds.base import Feature
from lowcross.features.label import Labels
from lowcross.features.vocabulary import Vocabulary
from lowcross.live.memory import LiveMemory
from lowcross.network.spec import TABLE
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import logger
from lowcross.tables import cells
from lowcross.tables.chunk import folded


def grow_pipeline(
    log: ClickLog, old_pipeline: Pipeline, old_labels: Labels, live: LiveMemory | None
) -> Fitted:
    """An earlier model's pipeline with the log's values added, and its counters as they were."""
    old, same, walk = old_pipeline.encoder, old_labels.same_outcomes(log.labels), None
    labels = _continued(old_labels, log.labels, old)
    log, known = replace(log, labels=labels), {folded(name) for name in (*old.columns, *log.pipeline.event)}
    if new := [name for name in log.files.header.columns if folded(name) not in known]:
        logger.warning(f"the --init model has no place for {listing(new)}. To use new columns, train afresh.")
    if live:
        if not log.clock or folded(log.clock.column) != folded(live.spec.time):
            raise InputError(f"the --init model's live features go by {live.spec.time!r}. Leave out --time.")
        walk = log.walk if isinstance(log, CandidateLog) else walk_log(log, live.spec, live if same else None)
    columns = deepcopy(list(old.columns.values()))
    features = [column for column in columns if isinstance(column, Feature)]
    for feature in features:
        feature.restart()
    counted = [item for feature in features for item in feature.fields if item.slots]
    statistics = Statistics(features, {item: str(item.vocabulary) for item in counted}, log)
    owners, settings = {item.vocabulary: item for item in counted}, log.settings
    grown = [
        _grown(
            vocabulary,
            *statistics.values(owners[index]),
            least_count(owners[index], settings),
            settings.max_values,
        )
        for index, vocabulary in enumerate(old.vocabularies)
    ]
    encoder = Encoder(columns, [vocabulary for vocabulary, _ in grown], comparison=old.comparison)
    counters = old.counters
    for item in encoder.fields:
        item.blank_share, item.new_share = statistics.blanks[item] / statistics.rows, 0.0
        if item.slots and not item.knots and not encoder.features[item.column].COMPUTED:
            values, counts = statistics.values(item)
            # Tomorrow will bring as many new ids.
            if settings.time and not encoder.features[item.column].POOLED:
                met = cells.mask(pc.is_in(values, old.vocabulary(item).values))
                item.new_share = float(counts[~met].sum() / statistics.total(item))
            item.unknown_share = _unknown_share(
                encoder.vocabulary(item), values, counts, statistics.total(item)
            )
    if not same:
        before, now = (
            ", ".join(f"{x.column} = {x.positive}" if x.positive else x.column for x in side.items)
            for side in (old_labels, log.labels)
        )
        logger.warning(
            f"the --init model predicts {before}, and this run {now}."
            " So its counters start again from this data alone."
        )
        counters = counters and counters.emptied()
    if counters:
        singles = [old.layout.slot_fields[slot] for slot in counters.slots]
        encoder = encoder.with_counters_of(
            old, _moved(counters, [grown[item.vocabulary or 0] for item in singles])
        )
    if old_pipeline.content.sentences:
        encode_texts(log, old_pipeline.content.sentences, list(old_pipeline.content.meanings))
    grouping = old_pipeline if old.comparison else log.pipeline
    kept = replace(log.pipeline, request=grouping.request, moment=grouping.moment)
    pipeline = replace(kept, live=old_pipeline.live, content=old_pipeline.content, encoder=encoder)
    return Fitted(pipeline, labels, walk, log.findings() + (walk.findings() if walk else []))


def _continued(old: Labels, new: Labels, encoder: Encoder) -> Labels:
    """The new log's labels, with the scales and the positions that the network has learned."""
    if [label.numeric for label in old.items] != [label.numeric for label in new.items]:
        raise InputError(
            f"the --init model has outputs for {listing(old.columns)}, and no others. Train afresh."
        )
    if read := [label.column for label in new.items if any(map(label.is_named, encoder.inputs))]:
        raise InputError(f"the --init model reads {read[0]!r}, so it cannot predict it. Train afresh.")
    items = [
        replace(label, low=before.low, scale=before.scale) if label.same_outcome(before) else label
        for label, before in zip(new.items, old.items, strict=True)
    ]
    return replace(new, items=tuple(items), positions=old.positions)


def _unknown_share(vocabulary: Vocabulary, values: pa.Array, counts: np.ndarray, total: int) -> float:
    """The share of the log's values that the vocabulary would lack, had it not seen that one row."""
    places = pc.index_in(values, vocabulary.values).fill_null(-1).to_numpy()
    return float(1 - counts[(places >= 0) & (vocabulary.counts[places] > 1)].sum() / total)


def _grown(
    old: Vocabulary, values: pa.Array, counts: np.ndarray, least: int, most: int
) -> tuple[Vocabulary, np.ndarray]:
    """The merged vocabulary, and each old value's place in it. Old embedded values keep their places."""
    known = pc.index_in(values, old.values).fill_null(-1).to_numpy()
    new = np.flatnonzero(known < 0)[: max(most - len(old.values), 0)]
    merged = np.concatenate([old.counts, counts[new]])
    merged[known[known >= 0]] += counts[known >= 0]
    order = np.concatenate(
        [np.arange(old.embedded), old.embedded + np.argsort(-merged[old.embedded :], kind="stable")]
    )
    embedded = old.embedded + int((merged[old.embedded :] >= least).sum())
    vocabulary = Vocabulary(
        pa.concat_arrays([old.values, values.take(new)]).take(order), merged[order], embedded
    )
    return vocabulary, np.argsort(order)[: len(old.values)]


def _moved(old: Counters, grown: list[tuple[Vocabulary, np.ndarray]]) -> Counters:
    """The same counts, at the entries of the grown vocabularies."""
    sizes = np.array([len(vocabulary.values) for vocabulary, _ in grown], np.int64)
    starts = np.cumsum(sizes) - sizes
    entry = np.concatenate(
        [[0], *(1 + start + places for start, (_, places) in zip(starts, grown, strict=True))]
    )
    counts = np.zeros((1 + sizes.sum() + len(old.keys), old.counts.shape[1]), np.float32)
    counts[entry], counts[1 + sizes.sum() :] = old.counts[: len(entry)], old.counts[len(entry) :]
    salts = new_salts(sizes)
    salts[entry] = old.salts
    return replace(old, sizes=sizes, salts=salts, counts=counts)


def grow_weights(weights: Arrays, old: Encoder, grown: Encoder) -> Arrays:
    """The old weights, copied for a grown encoder. A new value starts from its field's unknown row."""
    sources = [np.zeros(0 if grown.vocabularies else 1, np.int64)]
    for first, before, after in zip(old.first_rows, old.vocabularies, grown.vocabularies, strict=True):
        codes = np.arange(1 + after.embedded)
        sources.append(first + codes * (codes <= before.embedded))
    return {
        name: array[np.concatenate(sources)] if name == TABLE else array.copy()
        for name, array in weights.items()
    }
