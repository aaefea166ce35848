"""Fits the pipeline to the training rows: the roles from a sample, then vocabularies and scales from all."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.fit_content import content_features, find_likenesses, fit_content
from lowcross.dataset.leaks import leave_out_outcomes
from lowcross.dataset.live_keys import choose_live, history_length
from lowcross.dataset.live_walk import Walk, live_features, walk_log
from lowcross.dataset.optional_inputs import choose_optional_inputs, has_requests
from lowcross.dataset.pairs import additive_model, choose_counters, first_label
from lowcross.dataset.positives import CandidateLog
from lowcross.dataset.sampling import sample_rows
from lowcross.dataset.statistics import Statistics
from lowcross.errors import InputError, listing
from lowcross.features.encoder import Encoder
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.categorical import CategoricalFeature
from lowcross.features.label import Labels
from lowcross.features.roles import chosen_roles, infer_role
from lowcross.features.sample import ColumnSample
from lowcross.features.scaling import fit_scale
from lowcross.features.vocabulary import Vocabulary
from lowcross.live.spec import HISTORY
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.requests import never_returns
from lowcross.schema.findings import Finding
from lowcross.schema.layout import QUANTILE_SHARES, Field
from lowcross.schema.settings import AUTO, Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.threads import parallel_map

MOST_EMBEDDED_NUMBERS = 100  # With more numeric columns than this, `--numbers auto` only scales them.
_FEW_LIVE_ROWS = 50_000


class Fitted(NamedTuple):
    """A pipeline whose counters are yet to be filled, with all else that fitting it has shown."""

    pipeline: Pipeline
    labels: Labels
    walk: Walk | None
    findings: list[Finding]


def fit_pipeline(log: ClickLog) -> Fitted:
    """Fit each stage to what the stages before it give."""
    log.keys.require_matches()
    settings, shared = log.settings, _shared_columns(log)
    rows = sample_rows(log, log.pipeline, _sampled_names(log))
    clicks = log.labels.clicks(rows.labels)
    columns = _choose_roles(log, rows.chunk, {*shared, *shared.values()})
    _note_joins(log, columns)
    _drop_passing_ids(log, columns, rows.chunk)
    columns, labels, findings = leave_out_outcomes(log, columns, rows)
    features = _with_fields(columns.values(), rows.chunk, settings)
    likenesses, compares = find_likenesses(log, features, rows.chunk), has_requests(log, rows)

    computed, walk = list[Feature](), None
    if settings.user or settings.item:
        if isinstance(log, CandidateLog):
            walk = log.walk
        else:
            history = history_length(settings, any(likeness.user for likeness in likenesses))
            walk = walk_log(log, choose_live(log, columns, rows.chunk, clicks, compares, history))
        spec = walk.live.spec
        rows = rows.with_columns(spec.as_columns(walk.timeline.readings(rows.places)))
        computed += live_features(spec, settings.history)
    content = fit_content(log, features, likenesses)
    rows = rows.with_columns(content.columns(rows.chunk, features, log.pipeline.tables))
    columns |= _with_fields([*computed, *content_features(content)], rows.chunk, settings)

    encoder = _fit_encoder(log, columns, shared, rows.chunk)
    pipeline = replace(log.pipeline, live=walk and walk.live.spec, content=content, encoder=encoder)
    encoded = encoder.encode(rows.chunk)
    pipeline, walk = choose_optional_inputs(log, pipeline, walk, rows, encoded.values, compares)
    encoder = pipeline.encoder  # Optional inputs are only scaled, so the codes still hold.
    findings += log.findings() + (walk.findings() if walk else [])
    labels = _with_position_terms(labels, encoder, rows.chunk, encoded.codes, clicks)
    if settings.counters:
        # Live features count the pairs of a user or an item, and a large log teaches the network the others.
        pairs, unpaired = settings.pairs, list[str]()
        if walk and pairs == AUTO:
            pairs = AUTO if log.training_rows < _FEW_LIVE_ROWS else 0
            unpaired += filter(None, [settings.user, settings.item])
        counters = choose_counters(encoder, encoded.codes, clicks, log.training_rows, pairs, unpaired)
        encoder = encoder.with_counters(counters)
    return Fitted(replace(pipeline, encoder=encoder), labels, walk, findings)


def _with_fields(columns: Iterable[Column], sample: Chunk, settings: Settings) -> dict[str, Feature]:
    """The features among the columns, by name, each with the fields that it gives before it is fitted."""
    features = {column.name: column for column in columns if isinstance(column, Feature)}
    for name, feature in features.items():
        feature.fields = feature.make_fields(ColumnSample(name, sample, settings))
    return features


def _fit_encoder(log: ClickLog, columns: dict[str, Column], shared: dict[str, str], sample: Chunk) -> Encoder:
    """Give the features their vocabularies and scales, and drop those that prove useless."""
    settings = log.settings
    _check_attention(settings, columns)
    features = [column for column in columns.values() if isinstance(column, Feature)]
    few = sum(feature.role == "numeric" for feature in features) <= MOST_EMBEDDED_NUMBERS
    embed_numbers = few if settings.numbers == AUTO else settings.numbers == "buckets"
    owners = {
        item: shared.get(item.name, item.name)
        for feature in features
        for item in feature.fields
        if (embed_numbers and not feature.ONLY_SCALED) or not feature.is_quantity(item)
    }
    statistics = Statistics(features, owners, log)
    vocabularies: dict[str, Vocabulary] = {}
    for feature in features:
        if feature.NUMERIC:
            _fit_scales(feature, sample, statistics, settings)
        columns[feature.name] = _finished(feature, statistics, vocabularies, settings)
    encoder = Encoder(columns.values(), list(vocabularies.values()))
    if not encoder.fields:
        reasons = listing(f"{c.name}: {c.reason}" for c in columns.values() if c.role == "dropped")
        raise InputError(f"no column is left to learn from: {reasons}. Check the data and --drop.")
    return encoder


def _with_position_terms(
    labels: Labels, encoder: Encoder, sample: Chunk, codes: np.ndarray, clicks: np.ndarray
) -> Labels:
    """Counters must allow for positions before the network has learned them, so a simple model does first."""
    if not (positions := labels.positions):
        return labels
    places = positions.codes(sample)
    slots = [encoder.layout.slots(item)[0] for item in encoder.fields if item.slots]
    columns = np.vstack([places, codes[:, slots[:100]].T]).astype(np.int64)
    effects = additive_model(columns, first_label(clicks), rounds=15)[1][0]
    terms = np.pad(effects - np.log(np.exp(effects[places]).mean()), (0, len(positions) - len(effects)))
    return replace(labels, positions=replace(positions, terms=terms.tolist()))


def least_count(item: Field, settings: Settings) -> int:
    """How often a value must be seen to get an embedding of its own."""
    return settings.min_count if settings.min_count != AUTO else 10 if item.knots else 2


def _shared_columns(log: ClickLog) -> dict[str, str]:
    """For each column that borrows a vocabulary, the column that owns it."""
    pairs = [
        [log.files.header.find(name, " for --share") for name in pair.split("=")]
        for pair in log.settings.share
    ]
    pairs += [pair.split("=") for pair in log.settings.attend]  # Likeness needs one space of embeddings.
    if log.settings.history and log.settings.item:
        pairs.append([HISTORY, log.settings.item])
    shared = {borrower: owner for borrower, owner in pairs}  # noqa: C416
    if clashes := {borrower for borrower, owner in pairs if shared[borrower] != owner}:
        raise InputError(f"{listing(clashes)} is given two owners by --share and --attend. Keep one.")
    if chained := set(shared) & set(shared.values()):
        raise InputError(
            f"{listing(chained)} is on both sides of --share. Name one owner on each right side."
        )
    return shared


def _note_joins(log: ClickLog, columns: dict[str, Column]) -> None:
    """Say of each joined column where it comes from."""
    for number, table in enumerate(log.pipeline.tables):
        unknown = log.keys.unknown[number]
        lacking = f", which lacks the key of {unknown:,} rows" if unknown else ""
        as_of = f" as of its {table.versions.column}" if table.versions else ""
        for name in table.keys:
            columns[name].reason += f"; joins {table.name}{as_of}{lacking}"
        for name in table.columns:
            columns[name].reason += f"; from {table.name}"


def _drop_passing_ids(log: ClickLog, columns: dict[str, Column], sample: Chunk) -> None:
    """An id of one request or visit is never met again, so whatever is learned of it is of no use."""
    settings, clock = log.settings, log.row_clock
    seconds = clock.read(sample) if clock and clock.column in sample.columns else np.empty(0)
    for name, column in columns.items():
        if (
            not isinstance(column, Feature)
            or column.forced
            or column.role == "time"
            or name in (settings.user, settings.item)
        ):
            continue
        if (name,) == log.pipeline.request:
            columns[name] = Column(name, "the id of a request, whose rows stay on one side of the split")
        elif column.role == "categorical" and len(seconds) and never_returns(sample[name], seconds):
            if clock and name == clock.hours:
                columns[name] = Column(name, f"the time of day of {clock.column!r}; it only orders the rows")
            else:
                columns[name] = Column(name, "an id that never returns, such as a request's")


def _check_attention(settings: Settings, columns: dict[str, Column]) -> None:
    for pair in settings.attend:
        listed, candidate = (columns[name] for name in pair.split("="))
        if not getattr(listed, "POOLED", False) or candidate.role != "categorical":
            raise InputError(
                f"--attend {pair} needs a list and then a single id, and those columns are {listed.role} and"
                f" {candidate.role}. Swap them, or pass --multi for the list."
            )


def _sampled_names(log: ClickLog) -> list[str]:
    """The columns that may become features, and those that live features and positions need."""
    settings, chosen = log.settings, chosen_roles(log.files.header, log.settings, log.files.special)
    live = (settings.user, settings.item, settings.time) if settings.user or settings.item else ()
    unused = {*log.files.special, *(name for name in chosen if chosen[name] == "drop")}
    return [
        name for name in log.files.header.columns if name not in unused or name in (*live, settings.position)
    ]


def _choose_roles(log: ClickLog, sample: Chunk, sharing: set[str]) -> dict[str, Column]:
    """Every column with its role."""
    settings, chosen = log.settings, chosen_roles(log.files.header, log.settings, log.files.special)
    special, clock = log.files.special, log.clock
    only_orders = clock.column if clock and (clock.form == "number" or settings.positives) else None

    def choose(name: str) -> Column:
        if name in special:
            column = Column(name, f"--{special[name]}", role=special[name])
        elif chosen.get(name) == "drop":
            column = Column(name, "left out by --features" if settings.features else "--drop")
        elif name == only_orders and name not in chosen:
            column = Column(name, "--time; it only orders the rows")
        elif name in (settings.user, settings.item) and name not in chosen:
            sample.single(name)  # This refuses lists.
            column = CategoricalFeature(name, "--user" if name == settings.user else "--item")
        else:
            column = infer_role(ColumnSample(name, sample, settings), chosen.get(name))
        if name in sharing:
            if not isinstance(column, Feature) or column.NUMERIC:
                if name in chosen or name in special:
                    raise InputError(f"--share needs columns of ids, and {name!r} is {column.role}.")
                column = CategoricalFeature(name, "--share")
            column.forced = True
        return column

    return {column.name: column for column in parallel_map(choose, log.files.header.columns)}


def _fit_scales(feature: Feature, sample: Chunk, statistics: Statistics, settings: Settings) -> None:
    for item, values in zip(feature.fields, feature.read([feature], sample), strict=True):
        finite, counted = values[np.isfinite(values)], item in statistics.owners
        low, high = statistics.ranges[item]
        if feature.COMPUTED:  # The sample stands for all rows, which spares computing them twice.
            low, high = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
        if feature.is_quantity(item) and low < high:
            fit_scale(item, finite, low, high, settings.scaling)
            if item.kind == "number" and finite.any():
                item.zero_share = float((finite == 0).mean())
                item.quantiles = np.quantile(finite[finite != 0], QUANTILE_SHARES, method="nearest").tolist()
            item.curve = counted
        elif low == high and statistics.blanks[item] and not counted:
            # The field is a flag that is set or blank, and the blank is lower.
            below = low - max(abs(low), 1)
            item.knots, item.levels, item.median = [below, low], [0.0, 1.0], below


def _finished(
    feature: Feature, statistics: Statistics, vocabularies: dict[str, Vocabulary], settings: Settings
) -> Column:
    """The feature with only its useful fields, or a dropped column. Adds to `vocabularies`."""
    for item in feature.fields:
        item.blank_share = statistics.blanks[item] / statistics.rows
    faults = [_fault(item, feature, statistics, settings) for item in feature.fields]
    feature.fields = [item for item, fault in zip(feature.fields, faults, strict=True) if not fault]
    if not feature.fields:
        return Column(feature.name, faults[-1])
    remarks = [feature.reason, feature.remark()]
    for item in feature.fields:
        if item in statistics.owners and (vocabulary := _vocabulary(item, statistics, settings)):
            vocabularies.setdefault(statistics.owners[item], vocabulary)
            item.vocabulary = list(vocabularies).index(statistics.owners[item])
            item.slots = max(item.slots, 1)
            if statistics.capped(item) and not item.knots:
                remarks.append(f"capped at {settings.max_values:,} values (--max-values)")
    feature.reason = "; ".join(filter(None, remarks))
    return feature


def _fault(item: Field, feature: Feature, statistics: Statistics, settings: Settings) -> str:
    """Why a field is of no use, or nothing if it is of use."""
    if item.blank_share > settings.max_missing:
        return f"blank in {item.blank_share:.0%} of rows (--max-missing)"
    if item.blank_share == 1:
        return "always blank"
    if item.knots:
        return ""
    if item not in statistics.owners:
        return "constant"
    values, counts = statistics.values(item)
    if len(values) < 2 and not statistics.capped(item):
        return "constant"
    repeated = counts[(counts > 1) & cells.mask(values.is_valid())].sum()
    unique = repeated < 0.02 * (statistics.total(item) - statistics.blanks[item]) and item.blank_share < 0.01
    return (
        "a different value in nearly every row" if unique and not (feature.NUMERIC or feature.forced) else ""
    )


def _vocabulary(item: Field, statistics: Statistics, settings: Settings) -> Vocabulary | None:
    (values, counts), total = statistics.values(item), statistics.total(item)
    embedded = int((counts >= least_count(item, settings)).sum())
    # Whole numbers may be ids that no name gives away, so they may be more varied.
    whole = all(knot.is_integer() for knot in item.knots)
    if item.knots and len(values) > statistics.rows * (2 / 3 if whole else 1 / 3):
        # A number that seldom repeats is no id, but its common values, such as 0 or a blank, may matter.
        return Vocabulary(values[:embedded], counts[:embedded], embedded) if embedded else None
    item.unknown_share = float(1 - counts[counts > 1].sum() / total)
    if not settings.counters:  # Without counters, a value that has no embedding is as good as unknown.
        item.unknown_share = max(item.unknown_share, float(1 - counts[:embedded].sum() / total))
        values, counts = values[:embedded], counts[:embedded]
    return Vocabulary(values, counts, embedded)
