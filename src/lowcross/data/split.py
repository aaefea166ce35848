"""Which rows train, validate and test. The split is decided before anything is fitted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.data import cells, times
from lowcross.data.overlap import Overlap
from lowcross.data.roles import time_form
from lowcross.data.source import Chunk, Source
from lowcross.data.target import Target, spellings
from lowcross.errors import InputError, listing
from lowcross.progress import Progress, log
from lowcross.settings import Settings

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("train", "valid", "test")
MAX_PERIODS = 1000
_GOLDEN = (5**0.5 - 1) / 2
_TIME_SAMPLE = 1_000_000


@dataclass(frozen=True)
class Rows:
    """Labelled rows of one part."""

    part: int
    chunk: Chunk
    labels: np.ndarray
    times: np.ndarray | None


class Log:
    """The labelled rows of a job: the data, and any validation and test data, each row with its part."""

    def __init__(self, data: Any, valid: Any, test: Any, settings: Settings, progress: Progress) -> None:
        given = {TRAIN: data, VALID: valid, TEST: test}
        self.sources = {
            part: Source(rows, settings.encoding, [settings.label], skip_bad=settings.skip_bad_rows)
            for part, rows in given.items()
            if rows is not None
        }
        self.source, self.progress = self.sources[TRAIN], progress
        known = {name.strip().casefold() for name in self.source.columns}
        for part in self.source.parts:
            if extra := [name for name in part.columns if name.strip().casefold() not in known]:
                log.warning(
                    f"{part.name} has {listing(extra)}, which {self.source.name} lacks. They are not used."
                )
        special = {option: getattr(settings, option) for option in ("label", "weight", "group", "time")}
        found = {
            option: self.source.find(name, f" for --{option}") for option, name in special.items() if name
        }
        if list(found.values()).count(found["label"]) > 1:
            raise InputError(f"the label {found['label']!r} cannot also be --weight, --group or --time.")
        self.settings = settings = replace(settings, **found)  # type: ignore[arg-type]
        self.time_form: str | None = None
        self.everything_trains = False
        seen, sampled_times = self._survey()
        self.target = Target.infer(settings.label, seen, settings.positive, settings.weight)
        self.cuts, self.training_share = self._cuts(sampled_times)
        if settings.time:
            self._choose_period(sampled_times[np.searchsorted(self.cuts, sampled_times, "right") == TRAIN])

    def _choose_period(self, sampled_times: np.ndarray) -> None:
        """A day, or one unit of a plain number; longer where that would make too many periods."""
        if not len(sampled_times):
            raise InputError(f"no rows are older than --split {self.settings.split}. Give a later time.")
        self.first_time, span = sampled_times.min(), np.ptp(sampled_times)
        unit = self.settings.period or (1 if self.time_form == "number" else times.DAY)
        self.period = unit * max(1, np.ceil(span / unit / MAX_PERIODS))
        self.training_periods = len(np.unique(sampled_times // self.period))

    def train_on_everything(self) -> None:
        """From now on, validation and test rows are training rows too."""
        self.everything_trains, self.training_share = True, 1.0

    def _survey(self) -> tuple[set[str], np.ndarray]:
        """Count the rows, and find the label's values and an even sample of the times."""
        label, time = self.settings.label, self.settings.time
        seen: set[str] = set()
        sample, stride, self.rows, blank = np.empty(0), 1, 0, 0
        chunks = self.source.chunks([label, time] if time else [label])
        for chunk in self.progress.track("Reading labels", chunks):
            written = spellings(chunk.single(label))
            seen.update(written.unique().drop_null()[:100].to_pylist())
            if len(seen) > 2:
                break
            chunk = chunk.select(cells.mask(written.is_valid()))
            if time and len(chunk):
                sample = np.concatenate([sample, self._times(chunk)[-self.rows % stride :: stride]])
                if len(sample) > _TIME_SAMPLE:
                    sample, stride = sample[::2], stride * 2
            self.rows, blank = self.rows + len(chunk), blank + written.null_count
        if not seen and not blank:
            raise InputError(f"{self.source.name} has no rows.")
        return seen, sample

    def _times(self, chunk: Chunk) -> np.ndarray:
        name = self.settings.time
        assert name is not None
        values = chunk.single(name)
        if self.time_form is None:
            filled = (values if times.is_temporal(values) else cells.canonical(values)).drop_null()
            self.time_form = (time_form(name, filled, self.settings) if len(filled) else None) or "number"
        found, _ = times.seconds(values, self.time_form)
        if len(bad := np.flatnonzero(~np.isfinite(found))):
            raise chunk.error(name, bad[0], "is not a time. --time needs a date or a number in every row.")
        return found

    def _cuts(self, sampled_times: np.ndarray) -> tuple[np.ndarray, float]:
        """Where validation and test begin, in time or in a row's draw; and the share that trains."""
        written = self.settings.split
        if VALID in self.sources:
            if written:
                raise InputError("--valid already says which rows validate. Leave out --split.")
            return np.empty(0), 1.0
        shares = _shares(written or "8:1:1", by_time=bool(self.settings.time))
        if shares is None:
            cuts = self._cut_off_times(written or "")[: 1 if TEST in self.sources else 2]
        else:
            shares = np.trim_zeros(shares[:2] if TEST in self.sources else shares, "b")
            cuts = np.cumsum(shares)[:-1] / shares.sum()
            if not self.settings.time:
                return cuts, float(cuts[0])
            cuts = _time_quantiles(sampled_times, cuts)
        return cuts, float((sampled_times < cuts[0]).mean())

    def _cut_off_times(self, written: str) -> np.ndarray:
        values = pa.array([item.strip() for item in written.split(",")])
        cuts, _ = times.seconds(values, self.time_form or "ymd")
        if not self.settings.time or len(cuts) > 2 or np.isnan(cuts).any() or (np.diff(cuts) <= 0).any():
            raise InputError(
                f"--split {written!r} is not understood. Give shares such as 8:1:1 or, with --time, the times"
                " at which validation and test begin, such as 2024-03-01,2024-03-08."
            )
        return cuts

    def read(
        self, names: Sequence[str], task: str, only_training: bool = False, overlap: Overlap | None = None
    ) -> Iterator[Rows]:
        """The named columns of the rows that have a label. A full reading reports those that have none."""
        for part, source in self.sources.items():
            if part == TRAIN or not only_training or self.everything_trains:
                for rows in self._read(part, source, list(names), task, not only_training, overlap):
                    if self.everything_trains:
                        yield replace(rows, part=TRAIN)
                    elif rows.part == TRAIN or not only_training:
                        yield rows

    def _read(
        self, part: int, source: Source, names: list[str], task: str, report: bool, overlap: Overlap | None
    ) -> Iterator[Rows]:
        time = self.settings.time if part == TRAIN or self.everything_trains else None
        if part != TRAIN and self.target.weight in names and not source.has(self.target.weight):
            log.warning(f"{source.name} has no column {self.target.weight!r}, so its rows weigh 1 each.")
            names.remove(self.target.weight)
        chunks = source.chunks([*names, self.target.column, *([time] if time else [])])
        drawn, blank = np.random.default_rng(self.settings.seed).random(2), 0
        for chunk in self.progress.track(task, chunks, self.rows if part == TRAIN else None):
            labels = self.target.labels(chunk)
            labelled = ~np.isnan(labels)
            chunk, labels, blank = chunk.select(labelled), labels[labelled], blank + (~labelled).sum()
            when = self._times(chunk) if time and len(chunk) else None
            parts = np.full(len(chunk), part)
            if part == TRAIN:
                parts = np.searchsorted(self.cuts, _draw(labels, drawn) if when is None else when, "right")
            if overlap:
                overlap.add(chunk, labels, (parts == TRAIN) | self.everything_trains)
            for found in np.unique(parts):
                keep = parts == found
                yield Rows(int(found), chunk.select(keep), labels[keep], None if when is None else when[keep])
        if report:
            source.report_omissions(blank)


def _draw(labels: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each row. `drawn` holds each class's last one, and is updated.

    Steps of the golden ratio spread any stretch of a class evenly, so the split is stratified and close
    to exact, in one pass and whatever the order of the log.
    """
    draws = np.empty(len(labels))
    for label in (0, 1):
        members = np.flatnonzero(labels == label)
        if len(members):
            draws[members] = (drawn[label] + _GOLDEN * np.arange(1, len(members) + 1)) % 1
            drawn[label] = draws[members[-1]]
    return draws


def _shares(written: str, by_time: bool) -> np.ndarray | None:
    """Two or three shares, or None if the text should be cut-off times."""
    if not re.fullmatch(r" *\d*\.?\d+ *([:,/] *\d*\.?\d+ *){1,2}", written):
        return None
    shares = np.array(re.split("[:,/]", written), float)
    if by_time and ":" not in written and not np.isclose(shares.sum(), 1):
        return None
    if not shares[:2].all():
        raise InputError(f"--split {written} leaves no rows to train or to validate on. Try 8:1:1 or 9:1.")
    return shares


def _time_quantiles(sampled: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Times that cut near the shares. Equal times stay together, and each part gets one if it can."""
    distinct, counts = np.unique(sampled, return_counts=True)
    if len(distinct) < 2:
        raise InputError("the --time column has a single value, so it cannot split the rows. Leave it out.")
    before = (np.cumsum(counts) - counts) / len(sampled)
    places = np.abs(before - shares[:, None]).argmin(axis=1)[: len(distinct) - 1]
    places[0] = np.clip(places[0], 1, len(distinct) - len(places))
    places[1:] = np.maximum(places[1:], places[0] + 1)
    return np.asarray(distinct[places])
