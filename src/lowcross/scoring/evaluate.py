"""Measures a model on labelled rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.errors import InputError
from lowcross.features.index import id_keys, text_keys
from lowcross.features.label import is_labelled
from lowcross.features.seen import SeenRows, row_keys
from lowcross.live.memory import LiveMemory
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.events import event_timing, replay
from lowcross.pipeline.pipeline import Events
from lowcross.pipeline.resends import without_resends
from lowcross.progress import Progress
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.baseline import ModelBaseline, column_scores, matching_labels
from lowcross.scoring.measurement import Measurement
from lowcross.scoring.passes import ScoringPass, columns_to_read
from lowcross.scoring.verdict import BETTER, UNCLEAR
from lowcross.tables import cells
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource

_MOST_SLICE_NAMES = 100_000


def evaluate(
    model: TrainedModel,
    live: LiveMemory | None,
    source: Source,
    progress: Progress,
    *,
    group: str | None = None,
    by: str | None = None,
    baseline: tuple[TrainedModel, LiveMemory | None] | str | None = None,
    weight: str | None = None,
    negative_rate: float | None = None,
    label: str | None = None,
) -> dict[str, Any]:
    """The metrics of raw rows. Training's group, weight and negative rate apply unless others are given."""
    header, rate = (
        source.header.extended(model.pipeline.joined),
        negative_rate or model.settings.negative_rate,
    )

    def column(given: str | None, trained: str | None, option: str) -> str | None:
        name = given or (trained if trained and header.has(trained) else None)
        return name and header.find(name, f" for --{option}")

    labels = replace(model.labels, weight=column(weight, model.labels.weight, "weight"))
    headline, group, by = (
        labels.index(label),
        column(group, model.settings.group, "group"),
        column(by, None, "by"),
    )
    header.find(labels.columns[headline], ", the label")
    source = without_resends(model.pipeline, labels, source, event_timing(model.pipeline))
    positions = labels.positions if labels.positions and header.has(labels.positions.column) else None
    other, other_live = baseline if isinstance(baseline, tuple) else (None, None)
    compared = (
        header.find(baseline, " for --baseline, and there is no such model folder")
        if baseline and isinstance(baseline, str)
        else None
    )
    also = [
        *filter(header.has, labels.columns),
        *filter(None, [labels.weight, group, by, compared, positions.column if positions else None]),
    ]
    names, doubts, theirs = columns_to_read(model, source, also, replaying=True), list[Finding](), None
    if other:
        places = matching_labels(labels, other.labels, labels[headline])
        their_also = list(
            filter(source.has, filter(None, [other.labels.columns[0], other.settings.position]))
        )
        names += columns_to_read(other, source, their_also, replaying=True)
    rows = (
        SpooledSource(source, progress.track("Reading", source.chunks(names)))
        if live or other_live
        else source
    )
    events = _replayed(model, live, rows, progress, rate, "the model")
    if other:
        if live and other_live and other_live.state.newest < live.state.newest - live.spec.usual_wait:
            if other.shares_events_with(model):  # Its server would have had these events too.
                other_live = live
            else:
                evidence = (
                    "the baseline's live features lack events that the model has, so it is at a disadvantage."
                )
                doubts.append(finding("unfair-baseline", evidence, "Give it those events with `observe`."))
        their_events = _replayed(other, other_live, rows, progress, rate, "the baseline")
        theirs = ModelBaseline(other, their_events, places, their_also)

    scoring, measurement = (
        ScoringPass(model, rows.chunks(names), events, also),
        Measurement(model.scorer, rate, headline),
    )
    slice_names, given, blank = dict[int, str](), SeenRows(), 0
    for raw, batch, encoded, logits in scoring.run(progress):
        labelled = is_labelled(outcomes := labels.read(batch.chunk))
        given.add(row_keys(model.pipeline.encoder, batch.chunk, encoded.numbers, outcomes))
        chunk, outcomes, blank = (
            batch.chunk.select(labelled),
            outcomes[labelled],
            blank + int((~labelled).sum()),
        )
        extras = {}
        if theirs:
            extras["baseline"] = theirs.scores(raw)[labelled]
        elif compared:
            extras["baseline"] = np.full(outcomes.shape, np.nan)
            extras["baseline"][:, headline] = column_scores(chunk, compared, labels[headline])
        if by:
            values = cells.canonical(chunk.single(by))
            extras["slices"] = text_keys(values)
            if len(slice_names) < _MOST_SLICE_NAMES:
                distinct = values.unique()
                slice_names |= zip(
                    text_keys(distinct).tolist(), distinct.fill_null("(blank)").to_pylist(), strict=True
                )
        groups = id_keys(chunk.single(group)) if group else None
        measurement.add(
            logits[labelled],
            outcomes,
            labels.weights(chunk),
            groups,
            positions.codes(chunk) if positions else None,
            **extras,
        )
    source.report_omissions(blank)
    if (metrics := measurement.result(slice_names if by else None)) is None:
        raise InputError(f"{source.name} has no rows with a label and a weight above 0. Check the data.")

    doubts = _learned(model.seen.learned_share(given), "the model") + doubts
    if baseline and positions and not (other and other.labels.positions):
        evidence = "only the model allows for the rows' positions, so the baseline is at a disadvantage."
        doubts.append(finding("unfair-baseline", evidence, "Compare the two in an online test."))
    if doubts and metrics.get("verdict") == BETTER:
        metrics["verdict"] = UNCLEAR
    findings = (
        doubts + (_learned(theirs.learned_share(), "the baseline") if theirs else []) + scoring.findings()
    )
    return (
        metrics
        | {"weight": labels.weight, "negative_rate": rate, "findings": findings}
        | scoring.tally.summary()
    )


def _learned(share: float, who: str) -> list[Finding]:
    if not share:
        return []
    evidence = f"{who} learned from about {share:.0%} of these rows, so these figures flatter it."
    return [finding("seen-rows", evidence, "Evaluate on rows that it has not met, such as newer ones.")]


def _replayed(
    model: TrainedModel,
    live: LiveMemory | None,
    source: Source,
    progress: Progress,
    negative_rate: float,
    who: str,
) -> Events:
    if live is None:
        return None
    timeline, is_old = replay(model.pipeline, model.labels, live, source, progress, negative_rate)
    if is_old:
        raise InputError(
            f"{source.name} has rows as old as those that {who} learned from, so its figures would flatter"
            " it. Evaluate on rows that came after the training rows."
        )
    return timeline
