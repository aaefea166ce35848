"""Reads the labelled rows of a job, and tells of each whether it trains, validates or tests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.dataset.label_survey import LabelSurvey
from lowcross.dataset.overlap import Overlap
from lowcross.dataset.requests import find_clock, find_request
from lowcross.dataset.split import TEST, TRAIN, VALID, choose_cuts, draw_requests, draw_rows
from lowcross.dataset.spool import Rows, Spool
from lowcross.errors import InputError, listing
from lowcross.features.index import id_keys
from lowcross.features.kinds.time import time_form
from lowcross.features.label import Label, Labels, is_labelled
from lowcross.features.outputs import blend_weights
from lowcross.features.position import Positions
from lowcross.features.sample import ColumnSample
from lowcross.live.memory import LiveMemory
from lowcross.live.spec import HISTORY
from lowcross.pipeline.joins import joined, read_tables, replace_tables, written_paths
from lowcross.pipeline.side_tables import SideTable
from lowcross.progress import Progress, logger
from lowcross.schema.findings import Finding
from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk, folded
from lowcross.tables.source import Source
from lowcross.threads import prefetched

MAX_PERIODS = 1000
_TIME_SAMPLE = 1_000_000


class ClickLog:
    """The labelled rows of a job: the data, and any validation and test data, each row with its part.

    Args:
        join: Side tables, as the user gave them.
        stored: The side tables of a model to go on from, which those in `join` replace.
        known: That model's labels.
    """

    def __init__(
        self,
        data: Any,
        valid: Any,
        test: Any,
        settings: Settings,
        progress: Progress,
        join: Any = None,
        stored: Sequence[SideTable] = (),
        known: Sequence[Label] = (),
    ) -> None:
        expected = list(
            filter(
                None, dict.fromkeys([settings.label, *settings.label.split(",")[:50], *settings.value_label])
            )
        )
        given = {TRAIN: data, VALID: valid, TEST: test}
        self.sources = {
            part: Source(rows, settings.encoding, expected, skip_bad=settings.skip_bad_rows)
            for part, rows in given.items()
            if rows is not None
        }
        self.own_columns = self.sources[TRAIN].columns  # without those of side tables
        self.join_paths = written_paths(join)
        if stored:
            self.tables = replace_tables(stored, join, settings.encoding)
        else:
            self.tables = read_tables(join, self.sources[TRAIN], settings.encoding, settings.drop)
        sources = {part: joined(source, self.tables) for part, source in self.sources.items()}
        self.sources = self._joined = {part: source for part, (source, _) in sources.items()}
        self.source, self.joins, self.progress = self.sources[TRAIN], sources[TRAIN][1], progress
        self.scratch: Path | None = None  # for temporary files
        self._spool: Spool | None = None
        self._unlabelled: dict[int, int] = {}  # how many rows of each source had no label
        self.live: LiveMemory | None = None
        present = {folded(name) for name in self.source.columns}
        for part in self.source.parts:
            if extra := [name for name in part.columns if folded(name) not in present]:
                logger.warning(
                    f"{part.name} has {listing(extra)}, which {self.source.name} lacks. They are not used."
                )
        survey = LabelSurvey(self.source, settings, known)
        found = self._named_columns(settings, survey.columns)
        own = {HISTORY: HISTORY} if settings.history else {}
        attend = [
            [own.get(n) or self.source.find(n, " for --attend") for n in pair.split("=")]
            for pair in settings.attend
        ]
        self.settings = settings = replace(settings, attend=tuple(map("=".join, attend)), **found)  # type: ignore[arg-type]
        self.time_form: str | None = None
        self.everything_trains = False
        self.labels, sampled_times = self._survey(survey)
        # The columns that are never features, each with the option that named it.
        self.special: dict[str, str] = {
            found[option]: option for option in ("weight", "position") if option in found
        }
        self.special |= dict.fromkeys(survey.columns, "label")
        self.labels.index(settings.focus, "--focus")
        blend_weights(self.labels, settings.blend)
        self.findings: list[Finding] = []
        self.clock, self.request = self._requests()
        self._since = -np.inf  # Older rows are left out.
        self._split(sampled_times)

    def _requests(self) -> tuple[str | None, str | None]:
        """In a random split: the column that could split by time, and the one that marks a request."""
        if self.settings.time or VALID in self.sources:
            return None, None
        start = next(self.source.chunks([name for name in self.own_columns if name not in self.special]))
        clock, seconds = find_clock(start, self.settings)
        return clock, find_request(start, self.settings, clock, seconds)

    def description(self) -> dict[str, Any]:
        """The data's files, its rows and, if it is split by time, its first and last dates."""
        files = [part.path.name for part in self.source.parts if part.path]
        dated = self.settings.time and self.time_form != "number"
        dates = [
            str(np.datetime64(int(seconds), "s"))[:16].replace("T", " ") for seconds in self._span if dated
        ]
        return {"files": files[:3], "file_count": len(files), "rows": self.rows, "dates": dates}

    def join_findings(self) -> list[Finding]:
        """What the last reading showed of the side tables' keys."""
        return [item for join in self.joins for item in join.findings()]

    def by_clock(self, most_rows: int) -> "ClickLog":
        """The newest rows of a log that was split at random, split by time."""
        timed = copy(self)
        timed.sources, timed.clock, timed.request = {TRAIN: self._joined[TRAIN]}, None, None
        timed.settings = replace(self.settings, time=self.clock, split=None)
        timed.labels, sampled = timed._survey(LabelSurvey(self.source, self.settings))
        if timed.rows > most_rows:
            timed._since, timed.rows = np.quantile(sampled, 1 - most_rows / timed.rows), most_rows
        timed._split(sampled[sampled >= timed._since])
        return timed

    def _split(self, sampled_times: np.ndarray) -> None:
        self.cuts, self.training_share = self._cuts(sampled_times)
        if self.settings.time:
            self._choose_period(sampled_times[np.searchsorted(self.cuts, sampled_times, "right") == TRAIN])

    def _named_columns(self, settings: Settings, labels: list[str]) -> dict[str, str]:
        """The settings that name columns, as the log spells them."""
        named = {
            option: getattr(settings, option)
            for option in ("weight", "group", "time", "user", "item", "position")
        }
        found = {option: self.source.find(name, f" for --{option}") for option, name in named.items() if name}
        for option, name in found.items():
            if name in labels:
                raise InputError(f"the label {name!r} cannot also be --{option}.")
        if (settings.user or settings.item) and not settings.time:
            raise InputError(
                "--user and --item turn on live features, which need --time. Name the column of times."
            )
        keys = [found[option] for option in ("user", "item", "time", "position") if option in found]
        if len(set(keys)) < len(keys):
            raise InputError("--user, --item, --time and --position must name different columns.")
        if settings.history and not (settings.user and settings.item):
            raise InputError("--history needs --user and --item.")
        return found | {"label": ",".join(labels)}

    def _choose_period(self, sampled_times: np.ndarray) -> None:
        """A day, or one unit of a plain number; longer where that would make too many periods."""
        if not len(sampled_times):
            raise InputError(f"no rows are older than --split {self.settings.split}. Give a later time.")
        self.training_times = sampled_times
        self.first_time, span = sampled_times.min(), np.ptp(sampled_times)
        unit = self.settings.period or (1 if self.time_form == "number" else times.DAY)
        self.period = unit * max(1, np.ceil(span / unit / MAX_PERIODS))
        self.training_periods = len(np.unique(sampled_times // self.period))

    def for_refit(self) -> "ClickLog":
        """The same log, in which the validation and test rows are training rows too."""
        whole = copy(self)
        whole.everything_trains, whole.training_share = True, 1.0
        whole.sources = self._joined  # Its live features come from a walk of its own.
        return whole

    def _survey(self, survey: LabelSurvey) -> tuple[Labels, np.ndarray]:
        """Count the rows, and find the labels' values and an even sample of the times."""
        time, position, self._span = self.settings.time, self.settings.position, (np.inf, -np.inf)
        sample, stride, self.rows, positions = np.empty(0), 1, 0, []
        for chunk in self.progress.track(
            "Reading labels", self.source.chunks([*survey.columns, *filter(None, [time, position])])
        ):
            chunk = chunk.select(survey.add(chunk))
            if time and len(chunk):
                found = self._times(chunk)
                self._span = min(self._span[0], found.min()), max(self._span[1], found.max())
                sample = np.concatenate([sample, found[-self.rows % stride :: stride]])
                if len(sample) > _TIME_SAMPLE:
                    sample, stride = sample[::2], stride * 2
            drawn = np.random.default_rng(self.rows).random(len(chunk)) < 2000 / max(len(chunk), 1)
            positions.append(cells.text(chunk.single(position).filter(drawn)) if position else None)
            self.rows += len(chunk)
        if not positions:
            raise InputError(f"{self.source.name} has no rows.")
        items = survey.labels()
        return Labels(
            items,
            self.settings.weight,
            Positions.fit(position, pa.concat_arrays(positions)) if position else None,
        ), sample

    def _times(self, chunk: Chunk) -> np.ndarray:
        name = self.settings.time
        assert name is not None
        if self.time_form is None:
            chunk.single(name)  # refuses lists
            self.time_form = time_form(ColumnSample(name, chunk, self.settings)) or "number"
        found, _ = times.seconds(chunk.single(name), self.time_form)
        if len(bad := np.flatnonzero(~np.isfinite(found))):
            raise chunk.error(name, bad[0], "is not a time. --time needs a date or a number in every row.")
        return found

    def _cuts(self, sampled_times: np.ndarray) -> tuple[np.ndarray, float]:
        if VALID not in self.sources:
            parts, by_time = 2 if TEST in self.sources else 3, bool(self.settings.time)
            return choose_cuts(
                self.settings.split, parts, sampled_times if by_time else None, self.time_form or "ymd"
            )
        if self.settings.split:
            raise InputError("--valid already says which rows validate. Leave out --split.")
        return np.empty(0), 1.0

    @contextmanager
    def spooling(self, folder: Path) -> Iterator[None]:
        """In the block, scratch files go to this folder, and the data is parsed and split only once."""
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as place:
            # Live columns are added after the first reading, so a spool of that one would be of no use.
            live = self.settings.user or self.settings.item
            self.scratch, self._spool = folder, None if live else Spool(Path(place))
            try:
                yield
            finally:
                self._spool = None

    def read(
        self,
        names: Sequence[str],
        task: str,
        only_training: bool = False,
        last: bool = False,
        overlap: Overlap | None = None,
    ) -> Iterator[Rows]:
        """The named columns of the rows that have a label. The `last` reading reports the others."""
        for part, source in self.sources.items():
            if part != TRAIN and only_training and not self.everything_trains:
                continue
            self.progress.start(task, self.rows if part == TRAIN else None)
            for rows in self._pieces(part, list(names), last, overlap):
                if rows.part == TRAIN or not only_training:
                    yield rows
                self.progress.advance(len(rows.chunk))
            if last:
                source.report_omissions(self._unlabelled[part])

    def _pieces(self, part: int, names: list[str], last: bool, overlap: Overlap | None) -> Iterator[Rows]:
        spool = self._spool if part == TRAIN and not overlap else None
        if spool and spool.has(names):
            return spool.read(names, last)
        if spool and not spool.filled and not last:
            later = filter(None, [self.settings.weight, self.settings.group, self.settings.position])
            return spool.filling(self._parse(part, [*names, *later], overlap))
        return self._parse(part, names, overlap)

    def _parse(self, part: int, names: list[str], overlap: Overlap | None) -> Iterator[Rows]:
        source = self.sources[part]
        time = self.settings.time if part == TRAIN or self.everything_trains else None
        if part != TRAIN and self.labels.weight in names and not source.has(self.labels.weight):
            logger.warning(f"{source.name} has no column {self.labels.weight!r}, so its rows weigh 1 each.")
            names.remove(self.labels.weight)
        chunks = source.chunks(
            [*names, *self.labels.columns, *filter(None, [time, self.request if part == TRAIN else None])]
        )
        drawn, self._unlabelled[part] = np.random.default_rng(self.settings.seed).random(2), 0
        for chunk in prefetched(chunks):
            labels = self.labels.read(chunk)
            labelled = is_labelled(labels)
            self._unlabelled[part] += int((~labelled).sum())
            chunk, labels = chunk.select(labelled), labels[labelled]
            when = self._times(chunk) if time and len(chunk) else None
            parts = np.full(len(chunk), part)
            if part == TRAIN:
                draws = draw_rows(labels[:, 0] > 0, drawn) if when is None else when
                if self.request:
                    draws = draw_requests(id_keys(chunk.single(self.request)), self.settings.seed, draws)
                parts = np.where(draws < self._since, -1, np.searchsorted(self.cuts, draws, "right"))
            if overlap:
                overlap.add(chunk, labels[:, 0] > 0)
            for found in (TRAIN, VALID, TEST):
                if (keep := parts == found).any():
                    yield Rows(TRAIN if self.everything_trains else found, chunk, labels, when).select(keep)
