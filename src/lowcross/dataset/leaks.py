"""Finds the columns that are not known when a row is scored, and leaves them out of the model."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.hindsight import count_totals, knows_the_labels, knows_the_rows
from lowcross.dataset.live_flags import user_and_item
from lowcross.dataset.outcome_names import Suspicion, is_named_as_known, suspicion
from lowcross.dataset.properties import Groups
from lowcross.dataset.signals import TELLING_AUC, Signal, additive_auc, tell_together
from lowcross.features.index import id_keys, text_keys
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.label import Labels
from lowcross.features.sample import ColumnSample
from lowcross.schema.findings import Finding, finding
from lowcross.tables import cells, times

_STRONG_AUC = 0.75  # with which a name such as `rating` or `duration` is taken for an outcome's
_NO = text_keys(pa.array(["0", "false", "no", "n", "No", "N", "否"]))
_MOST_OWNERS, _MOST_PAIRED, _MOST_TOTALS = 8, 20, 100  # columns
_PAIRED_ROWS = 2500  # of each class


def leave_out_outcomes(
    log: ClickLog, columns: Mapping[str, Column], rows: LabelledBatch
) -> tuple[dict[str, Column], Labels, list[Finding]]:
    """The columns with the outcomes dropped, the labels without positions that leak, and what to tell."""
    inquiry, labels = _Inquiry(log, columns, rows), log.labels
    reasons, doubts = inquiry.verdicts()
    findings = []
    if reasons:
        trust = shlex.quote(",".join([*log.settings.trust, *reasons]))
        advice = f"To keep what is known when a row is scored, pass --trust {trust}."
        findings.append(finding("outcome", f"left out as outcomes: {_listed(reasons)}.", advice, *reasons))
    if doubts:
        drop = shlex.quote(",".join([*log.settings.drop, *doubts]))
        advice = f"What is not known when a row is scored makes the figures too good: pass --drop {drop}."
        findings.append(finding("leak", f"kept, as they may be honest: {_listed(doubts)}.", advice, *doubts))
    dropped = {name: Column(name, f"an outcome: it {reason}") for name, reason in reasons.items()}
    if labels.positions and inquiry.position_leaks(name := labels.positions.column):
        evidence = f"--position {name!r} tells which rows were clicked, so the model does not use it."
        findings.append(finding("outcome", evidence, "Log the position of every row that is shown.", name))
        dropped[name], labels = (
            Column(name, "--position, but it tells the clicks"),
            replace(labels, positions=None),
        )
    return {**columns, **dropped}, labels, findings


def _listed(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name!r} {reason}" for name, reason in reasons.items())


class _Inquiry:
    """The evidence on each column, from a sample of the training rows."""

    def __init__(self, log: ClickLog, columns: Mapping[str, Column], rows: LabelledBatch) -> None:
        self.log, self.chunk, self.outcomes = log, rows.chunk, list(_outcomes(log.labels, rows.labels))
        clock, settings = log.row_clock, log.settings
        self.features = {
            name: column
            for name, column in columns.items()
            if isinstance(column, Feature) and name not in (clock.columns if clock else ())
        }
        self.keys = [
            *filter(None, [settings.user, settings.item]),
            *(table.key for table in log.pipeline.tables),
        ]
        self.user_and_item = user_and_item(self.features)
        trusted = _trusted(log) | set(self.keys)
        self.suspects = [name for name in self.features if name not in trusted]
        self.signal, self.owner = cache(self._signal), cache(self._owner)
        self.owners = self._owners() if self.suspects else {}

    def verdicts(self) -> tuple[dict[str, str], dict[str, str]]:
        """Why each outcome is taken for one, and why each doubtful column that is kept may be one."""
        reasons, doubts = self._computed_afterwards(), dict[str, str]()
        for name in self.suspects:
            if name not in reasons and (verdict := self._alone(name)):
                (reasons if verdict[0] else doubts)[name] = verdict[1]
        if self.log.row_clock:
            for label, known, outcome in self.outcomes:
                reasons |= self._in_pairs(label, known, outcome, reasons)
                reasons |= self._in_sum(label, known, outcome, reasons)
        return {name: reasons[name] for name in self.suspects if name in reasons}, doubts

    def position_leaks(self, name: str) -> bool:
        """Whether the position is logged only on clicks, or has a value of its own on them."""
        signal = Signal(_keys(self.chunk.single(name)))
        return any(signal.take(known).implies(outcome) for _, known, outcome in self.outcomes[:1])

    # Single columns

    def _alone(self, name: str) -> tuple[bool, str] | None:
        """Whether to leave a column out, and the evidence. None if there is no evidence."""
        named, in_a_log = suspicion(name), bool(self.log.row_clock)
        for label, known, outcome in self.outcomes:
            signal = self.signal(name) if known.all() else self.signal(name).take(known)
            if (auc := signal.auc(outcome)) > TELLING_AUC:
                return in_a_log or named > Suspicion.NONE, f"alone gives an AUC of {auc:.3f} for {label!r}"
            if signal.implies(outcome) and not self.owner(name):
                return in_a_log or named > Suspicion.NONE, f"has values that occur only with {label!r}"
            if signal.rules_out(outcome) and not is_named_as_known(name) and not self.owner(name):
                return in_a_log or named > Suspicion.WEAK, f"has values that rule {label!r} out"
            if named == Suspicion.POSSIBLE and auc > _STRONG_AUC and self._is_the_rows(name):
                return True, f"is named like an outcome, and alone gives an AUC of {auc:.3f} for {label!r}"
        return (
            (True, "is named like an outcome")
            if named == Suspicion.SURE and self._is_the_rows(name)
            else None
        )

    def _is_the_rows(self, name: str) -> bool:
        """Whether the column describes the single row, and not its user or its item."""
        return name not in self.log.pipeline.joined and not self.owner(name)

    def _computed_afterwards(self) -> dict[str, str]:
        """The totals and rates of users or items that include the log's own rows."""
        joined = self.log.pipeline.joined
        names = [name for name in self.suspects if name in joined or self.signal(name).numeric]
        names.sort(key=lambda name: (suspicion(name) == Suspicion.NONE, name not in joined))
        owners = {name: owner for name in names[:_MOST_TOTALS] if (owner := self.owner(name))}
        totals = count_totals(self.log, {owner: id_keys(self.chunk[owner]) for owner in owners.values()})
        reasons = {}
        for name, owner in owners.items():
            signal = self._signal(name, lag=False)
            if knows_the_labels(signal, totals[owner]):
                reasons[name] = f"was computed from this log's labels for each {owner}"
            elif name in joined and knows_the_rows(signal, totals[owner]):
                reasons[name] = f"counts this log's rows for each {owner}"
        # What was exported beside such a column is as late as it is, even if it is too rare to prove that.
        late = {owners[name]: name for name in reasons}
        for name, owner in owners.items():
            if owner in late and suspicion(name) in (Suspicion.WEAK, Suspicion.SURE):
                reasons.setdefault(name, f"sums up outcomes, as {late[owner]!r} does")
        return reasons

    # Several columns

    def _may_take_part(self, name: str) -> bool:
        """Whether the column could be the outcome among several that give the label away together."""
        known = name in self.user_and_item or is_named_as_known(name)
        return name in self.suspects and not known and not self.owner(name)

    def _in_pairs(
        self, label: str, known: np.ndarray, outcome: np.ndarray, gone: Mapping[str, str]
    ) -> dict[str, str]:
        random = np.random.default_rng(0)
        drawn = np.sort(
            np.concatenate(
                [random.permutation(np.flatnonzero(side))[:_PAIRED_ROWS] for side in (outcome, ~outcome)]
            )
        )
        rows, outcome = np.flatnonzero(known)[drawn], outcome[drawn]
        names = [name for name in self.features if name not in gone]
        names = sorted(names, key=lambda name: name not in self.keys and suspicion(name) == Suspicion.NONE)[
            :_MOST_PAIRED
        ]
        signals, reasons = {name: self.signal(name).take(rows) for name in names}, dict[str, str]()
        for name, other in product(filter(self._may_take_part, names), names):
            if name == other or name in reasons or not tell_together(signals[name], signals[other], outcome):
                continue
            # Of the seconds watched and the video's length, only the first is an outcome.
            ours, theirs = (signals[column].auc(outcome) for column in (name, other))
            if not self._may_take_part(other) or (suspicion(name), ours) >= (suspicion(other), theirs - 0.1):
                reasons[name] = f"gives {label!r} away together with {other!r}"
        for name in (name for name in self.suspects if isinstance(self.features[name], ListFeature)):
            for owner, holds in self._memberships(name, rows):
                if name not in gone and Signal(holds).implies(outcome):
                    reasons[name] = f"lists the row's {owner} only where {label!r} happened"
        return reasons

    def _memberships(self, name: str, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """For each column of ids, whether a list holds the row's id."""
        separator = getattr(self.features[name], "separator", "") or "|"
        values, places, _ = cells.tokens(self.chunk[name].take(rows), separator, 1000)
        listed = text_keys(values)
        for owner in self.owners:
            matches = listed == id_keys(self.chunk[owner].take(rows))[places]
            yield owner, np.bincount(places, matches, len(rows)) > 0

    def _in_sum(
        self, label: str, known: np.ndarray, outcome: np.ndarray, gone: Mapping[str, str]
    ) -> dict[str, str]:
        """Strong columns, of which each is a noisy copy of the label, and which together leave no doubt."""
        signals = {name: self.signal(name).take(known) for name in self.suspects if name not in gone}
        aucs = {name: signal.auc(outcome) for name, signal in signals.items()}
        strong = [name for name in aucs if aucs[name] > _STRONG_AUC and self._may_take_part(name)][
            :_MOST_PAIRED
        ]
        if (
            len(strong) < 2
            or (auc := additive_auc([signals[name] for name in strong], outcome)) <= TELLING_AUC
        ):
            return {}
        return dict.fromkeys(strong, f"is one of {len(strong)} that give an AUC of {auc:.3f} for {label!r}")

    # What the columns hold

    def _signal(self, name: str, lag: bool = True) -> Signal:
        """With `lag`, another time counts from the row's own."""
        feature, values, clock = self.features[name], self.chunk[name], self.log.row_clock
        if isinstance(feature, TimeFeature):
            seconds = times.seconds(values, feature.form, self.log.settings.timezone)[0]
            timed = lag and clock and clock.column in self.chunk.columns
            return Signal(seconds - clock.read(self.chunk) if clock and timed else seconds)
        if cells.is_list(values):
            return Signal(cells.numbers(pc.list_value_length(values))[0])
        return Signal(self.chunk.parsed(name)[0] if feature.role == "numeric" else _keys(values))

    def _owners(self) -> dict[str, Groups]:
        """The ids of users, items and the like."""
        ids = [name for name, feature in self.features.items() if feature.role == "categorical"]
        entities = [
            name for name in ids if ColumnSample(name, self.chunk, self.log.settings).named_like_entity
        ]
        names = [name for name in dict.fromkeys([*self.keys, *entities, *ids]) if name in self.chunk.columns]
        keys = {name: id_keys(self.chunk.single(name)) for name in names[: 5 * _MOST_OWNERS]}
        groups = {name: Groups(ids) for name, ids in keys.items() if (ids != 0).mean() > 0.5}
        many = [
            name for name in groups if name in self.keys or 20 <= groups[name].count < 0.99 * len(self.chunk)
        ]
        return {name: groups[name] for name in many[:_MOST_OWNERS]}

    def _owner(self, name: str) -> str | None:
        """The id for which the column is fixed, as a property is and an outcome is not."""
        codes = self._signal(name, lag=False).codes
        return next(
            (owner for owner, groups in self.owners.items() if owner != name and groups.fix(codes)), None
        )


def _keys(values: pa.Array) -> np.ndarray:
    keys = id_keys(values)
    return np.where(np.isin(keys, _NO), 0, keys)


def _trusted(log: ClickLog) -> set[str]:
    """The columns that the user vouched for, or named for a part in the network."""
    header, settings = log.files.header, log.settings
    paired = [name for pair in (*settings.share, *settings.attend) for name in pair.split("=")]
    named = {header.find(name) for name in (*settings.features, *paired) if header.has(name)}
    return named.union(*(header.matching(pattern, " for --trust") for pattern in settings.trust))


def _outcomes(labels: Labels, values: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each label's name, the rows that have it, and whether it happened there.

    A number happens above its median.
    """
    for label, column in zip(labels.items, labels.clicks(values).T, strict=True):
        known = ~np.isnan(column)
        outcome = column[known] > (np.median(column[known]) if label.numeric and known.any() else 0)
        if min(outcome.sum(), (~outcome).sum()) >= 10:
            yield label.column, known, outcome
