"""Looks in a sample of the training rows for columns that give a label away."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.features.encoder import Encoded, Encoder
from lowcross.features.sample import name_words
from lowcross.schema.findings import Finding, finding
from lowcross.schema.layout import Field

TELLING_AUC = 0.96
_LEAST_ROWS = 30  # that a rule must rest on
_BINS = 32
_NOTHING = (None, "0", "false", "no", "n", "否")
# A name, as its words joined by spaces, that tells of something that a user did with an item.
_OUTCOME = re.compile(
    r"\b(click(ed|s)?|liked?|likes|dislike|hate|favou?rited?|rating|rated|purchased?|buy|bought|ordered|paid"
    r"|convert(ed)?|conversions?|attributed|revenue|gmv|refund(ed)?|cart|checkout|install(ed)?|watched|dwell|scroll"
    r"|bounced?|skip(ped)?|finish(ed)?|completed?|completion|label|target|outcome|reward"
    r"|is (follow|share|comment|forward|view|order|play)|(long|valid) (view|play)"
    r"|(watch|play|read|view|stay|listen|call) ?(time|seconds|secs?|ms|minutes|duration|ratio|percent))\b"
    r"|^duration$|点击|点赞|购买|转化|停留|观看|评分"
)
# A word that makes it a summary of the past, or a property of the user or the item.
_HONEST = re.compile(
    r"\b(before|prev|previous|prior|past|last|recent|hist|history|lag|since|ago|ever|avg|average|mean|median|max|min|total"
    r"|sum|num|n|number|count|cnt|rate|ctr|\d+ ?[hdwm]|days?|weeks?|months?"
    r"|id|type|user|item|credit|age|pred|predicted)\b|历史|率"
)


def find_leaks(log: ClickLog, encoder: Encoder, rows: Encoded, clicks: np.ndarray) -> list[Finding]:
    """One finding that names every suspect, or none."""
    joined = set(log.pipeline.joined)
    fields = [item for item in encoder.fields if not encoder.features[item.column].COMPUTED]
    ids = [rows.codes[:, encoder.layout.slots(item)[0]] for item in fields if item.kind == "id"][:50]
    reasons: dict[str, str] = {}
    for item in fields:
        levels, happened = _levels(item, encoder, rows)
        for label, known, outcome in _outcomes(log, clicks):
            if item.column in reasons:
                break
            auc, gain = _alone(levels[known], outcome)
            words = " ".join(name_words(item.column))
            vouched = item.column in joined or item.column in log.settings.features or _HONEST.search(words)
            if auc > TELLING_AUC:
                reasons[item.column] = f"alone gives an AUC of {auc:.3f} for {label!r}"
            elif _implies(levels[known], happened[known], outcome) and not _follows_an_id(levels, ids):
                reasons[item.column] = f"has values that settle {label!r}"
            elif gain > 8 and _OUTCOME.search(words) and not vouched and not _follows_an_id(levels, ids):
                reasons[item.column] = f"is named like an outcome, and goes with {label!r}"
    if not reasons:
        return []
    evidence = "; ".join(f"column {name!r} {reason}" for name, reason in reasons.items())
    drop = shlex.quote(",".join([*log.settings.drop, *reasons]))
    remedy = "take it out of --features" if log.settings.features else f"pass --drop {drop}"
    advice = f"If a column is not known when a row is scored, the figures will be too good: {remedy}."
    return [finding("leak", f"{evidence}.", advice, *reasons)]


def _outcomes(log: ClickLog, clicks: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each label's name, the rows that have it, and whether it happened there.

    A number happens above its median.
    """
    for label, column in zip(log.labels.items, clicks.T, strict=True):
        known = ~np.isnan(column)
        outcome = column[known] > (np.median(column[known]) if label.numeric and known.any() else 0)
        if min(outcome.sum(), (~outcome).sum()) >= 10:
            yield label.column, known, outcome


def _levels(item: Field, encoder: Encoder, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """Each row's value or range of values, and whether the cell is neither a blank nor a no."""
    if item.slots and not encoder.features[item.column].NUMERIC:
        codes = rows.codes[:, encoder.layout.slots(item)[0]]
        common = encoder.vocabulary(item).values[:20].to_pylist()
        return codes, ~np.isin(codes, [code for code, value in enumerate(common, 1) if value in _NOTHING])
    numbers = rows.numbers[encoder.numeric_fields.index(item)]
    ordered = np.sort(numbers[np.isfinite(numbers)])
    edges = np.unique(ordered if len(np.unique(ordered)) <= _BINS else ordered[:: len(ordered) // _BINS + 1])
    happened = ~np.isnan(numbers) & ((numbers != 0) | (item.kind != "number"))
    return np.where(happened, 2 + np.searchsorted(edges, numbers, "right"), np.isnan(numbers)), happened


def _alone(levels: np.ndarray, outcome: np.ndarray) -> tuple[float, float]:
    """The AUC of the levels' click rates, and their gain in log-likelihood, each half judged by the other."""
    levels = (np.cumsum(np.bincount(levels) > 0) - 1)[levels]  # Only those that occur need a cell.
    size, base = levels.max() + 1, outcome.mean()
    half = np.random.default_rng(0).integers(2, size=len(levels))
    cells = half * size + levels
    clicks, others = (np.bincount(cells, side, 2 * size) for side in (outcome, ~outcome))
    prior = 1 / min(base, 1 - base)
    rates = np.roll((clicks + prior * base) / (clicks + others + prior), size)
    gain = clicks @ np.log(rates / base) + others @ np.log((1 - rates) / (1 - base))
    rank = np.unique(rates, return_inverse=True)[1]
    hits, misses = np.bincount(rank, clicks), np.bincount(rank, others)
    return float(hits @ (np.cumsum(misses) - misses / 2) / hits.sum() / misses.sum()), float(gain)


def _implies(levels: np.ndarray, happened: np.ndarray, outcome: np.ndarray) -> bool:
    """Whether a filled or empty cell, or one of a few common values, leaves next to no doubt of the label."""
    base, rows, clicks = outcome.mean(), np.bincount(levels), np.bincount(levels, outcome)
    common = (clicks > 0.2 * outcome.sum()) & ((rows > 0).sum() <= 20)
    rows, clicks = np.append(rows[common], happened.sum()), np.append(clicks[common], outcome[happened].sum())
    expected_others = rows * (1 - base)
    surely = (
        (expected_others >= _LEAST_ROWS / 2) & (rows >= _LEAST_ROWS) & (rows - clicks <= expected_others / 40)
    )
    never = any(
        not outcome[side].any() and side.sum() * base >= 2 * _LEAST_ROWS for side in (happened, ~happened)
    )
    return bool(surely.any() or never)


def _follows_an_id(levels: np.ndarray, ids: list[np.ndarray]) -> bool:
    """Whether the value is fixed for each value of some larger id, as a property is and an outcome is not."""
    shares = np.bincount(levels) / len(levels)
    for codes in ids:
        order = np.argsort(codes, kind="stable")
        same = (np.diff(codes[order]) == 0) & (codes[order][1:] > 0)
        larger = len(np.unique(codes)) > 2 * (shares > 0).sum()
        if (
            larger
            and same.sum() > 100
            and (np.diff(levels[order]) != 0)[same].mean() < 0.05 * (1 - shares @ shares)
        ):
            return True
    return False
