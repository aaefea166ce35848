"""Fits the encoder to the training rows: the roles from a sample, then vocabularies and scales from all."""

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.pairs import choose_counters
from lowcross.dataset.sampling import sample_rows
from lowcross.dataset.statistics import Statistics
from lowcross.errors import InputError, listing
from lowcross.features.encoder import Encoder
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.categorical import CategoricalFeature
from lowcross.features.roles import chosen_roles, infer_role
from lowcross.features.sample import ColumnSample
from lowcross.features.scaling import fit_scale
from lowcross.features.vocabulary import Vocabulary
from lowcross.progress import logger
from lowcross.schema.layout import QUANTILE_SHARES, Field
from lowcross.schema.settings import AUTO, Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

MOST_EMBEDDED_NUMBERS = 100  # With more numeric columns than this, `--numbers auto` only scales them.


def fit_encoder(log: ClickLog) -> tuple[Encoder, int]:
    """The encoder, whose counters are yet to be filled, and the number of training rows."""
    settings, shared = log.settings, _shared_columns(log)
    columns, sample, labels = _choose_roles(log, {*shared, *shared.values()})
    features = [column for column in columns.values() if isinstance(column, Feature)]
    for feature in features:
        feature.fields = feature.make_fields(ColumnSample(feature.name, sample, settings))
    few = sum(feature.role == "numeric" for feature in features) <= MOST_EMBEDDED_NUMBERS
    embed_numbers = few if settings.numbers == AUTO else settings.numbers == "buckets"
    owners = {
        item: shared.get(item.name, item.name)
        for feature in features
        for item in feature.fields
        if embed_numbers or not feature.is_quantity(item)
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
    if settings.counters and settings.time and log.training_periods < 3:
        logger.warning(
            "the training rows span fewer than three periods, so there is little past to count and counters"
            " are off. For a log this short, pass a shorter period, as in --period 1h."
        )
    elif settings.counters:
        codes = encoder.encode(sample).codes
        encoder = encoder.with_counters(
            choose_counters(encoder, codes, labels, statistics.rows, settings.pairs)
        )
    return encoder, statistics.rows


def least_count(item: Field, settings: Settings) -> int:
    """How often a value must be seen to get an embedding of its own."""
    return settings.min_count if settings.min_count != AUTO else 10 if item.knots else 2


def _shared_columns(log: ClickLog) -> dict[str, str]:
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


def _choose_roles(log: ClickLog, sharing: set[str]) -> tuple[dict[str, Column], Chunk, np.ndarray]:
    """Every column with its role, and the sample of rows that decided them, with its labels."""
    settings, chosen = log.settings, chosen_roles(log.source, log.settings)
    special = {settings.weight: "weight", settings.label: "label"}
    names = [name for name in log.source.columns if name not in special and chosen.get(name) != "drop"]
    sample, labels = sample_rows(log, names)
    columns = {}
    for name in log.source.columns:
        if name in special:
            column = Column(name, f"--{special[name]}", role=special[name])
        elif chosen.get(name) == "drop":
            column = Column(name, "--drop")
        elif name == settings.time and name not in chosen and log.time_form == "number":
            column = Column(name, "--time; it only orders the rows")
        else:
            column = infer_role(ColumnSample(name, sample, settings), chosen.get(name))
        if name in sharing:
            if not isinstance(column, Feature) or column.NUMERIC:
                if name in chosen or name in special:
                    raise InputError(f"--share needs columns of ids, and {name!r} is {column.role}.")
                column = CategoricalFeature(name, "--share")
            column.forced = True
        columns[name] = column
    return columns, sample, labels


def _fit_scales(feature: Feature, sample: Chunk, statistics: Statistics, settings: Settings) -> None:
    for item, values in zip(feature.fields, feature.training_values(sample), strict=True):
        (low, high), counted = statistics.ranges[item], item in statistics.owners
        if feature.is_quantity(item) and low < high:
            finite = values[np.isfinite(values)]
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
            item.vocabulary, item.slots = (
                list(vocabularies).index(statistics.owners[item]),
                max(item.slots, 1),
            )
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
