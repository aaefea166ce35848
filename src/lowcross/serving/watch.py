"""The model that a server answers with, replaced whenever its folder holds a new, whole one."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lowcross.errors import InputError
from lowcross.eventlog.places import open_log
from lowcross.eventlog.store import Unavailable, Unsafe
from lowcross.model.folder import load_model, model_id, previous_of
from lowcross.model.scorer import Backend
from lowcross.model.zones import in_zone
from lowcross.network.cpu import CpuBackend
from lowcross.progress import logger
from lowcross.serving.answers import Served
from lowcross.serving.feed import Feed
from lowcross.serving.follower import Follower
from lowcross.serving.monitor import Monitor

POLL_SECONDS = 1.0  # between looks at the folder
EVENT_SECONDS = 0.1  # between looks at the event log
_MODEL_SUFFIXES = (".json", ".safetensors", ".arrow")


def server_file(folder: Path, name: str) -> Path:
    """Where a server keeps a file: beside the model's folder, or in it if nothing else is mounted."""
    if _is_mounted(folder):
        return folder / name
    # A symbolic link is not resolved, so it keeps its files when it is pointed at a newer model.
    return Path(f"{folder if folder.name.strip('.') else folder.resolve()}.{name}")


def _is_mounted(folder: Path) -> bool:
    """Whether this folder itself is mounted, as into a container."""
    with suppress(OSError):  # Only Linux's own list shows a mount within one file system.
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
        unescaped = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point) for point in points)
        return os.fsencode(folder.resolve()) in unescaped
    return os.path.ismount(folder.resolve())


class Watcher:
    """Holds the `current` model. `refused` says why the folder's present content is not served, if so.

    Args:
        events: Where the event log is. By default it is a file beside the folder.
        lossy_events: Accept a Redis that can lose events.
        join: Side tables that replace each model's own.
        blend: Weights that replace each model's own --blend.
        timezone: The zone of a model that stored none.
    """

    def __init__(
        self,
        folder: Path,
        backend: Backend | None = None,
        events: str | None = None,
        lossy_events: bool = False,
        join: Any = None,
        blend: Any = None,
        timezone: str | None = None,
    ) -> None:
        self.folder, self.join, self.blend, self.timezone = folder, join, blend, timezone
        self.backend = backend or CpuBackend()
        self.refused = ""
        self._seen = self._stamps()
        self.open_log = partial(open_log, events or server_file(folder, "events.sqlite"), lossy_events)
        follower, log = self._load(), self.open_log()
        if _is_mounted(folder):
            logger.warning(
                f"{folder} is itself mounted, so a swap reaches this server only when it is started again."
                " Mount the folder that holds the model instead."
            )
        try:
            if events or follower.served.live:
                log.check_writable()
        except Unsafe as error:
            raise InputError(f"{error}.") from None
        except Unavailable:
            pass  # Scoring needs no log, and the feed tells of this.
        self.feed = Feed(log, follower)
        self.feed.poll()

    @property
    def current(self) -> Served:
        return self.feed.follower.served

    def _stamps(self) -> list[tuple[int, ...]]:
        try:
            files = (path for path in self.folder.iterdir() if path.suffix in _MODEL_SUFFIXES)
            return sorted((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
        except OSError:
            return []

    def _load(self, running: str | None = None) -> Follower:
        """The folder's model. It gets the events of the one that it replaced, unless that is `running`."""
        stored, name = load_model(self.folder, self.backend), model_id(self.folder)
        if self._stamps() != self._seen:
            raise InputError(f"{self.folder} changed while it was read. Try again.")
        model, live = in_zone(*stored, self.timezone)
        specs = {name: stored[1].spec} if stored[1] else {}
        with suppress(InputError, OSError):  # There may be none, or it may have been replaced for its damage.
            if live and (former_name := model_id(previous_of(self.folder))) != running:
                former, former_live = load_model(previous_of(self.folder), CpuBackend())
                zoned, zoned_live = in_zone(former, former_live, self.timezone)
                if former_live and zoned_live and model.shares_events_with(zoned):
                    live.state, specs[former_name] = live.state.merged(zoned_live.state), former_live.spec
        model = model.blending(self.blend).joining(self.join)
        return Follower(Served(model, live, name, Monitor(model.pipeline, live)), specs)

    def check(self) -> None:
        """Swap the folder's model in if it has changed and is whole, and start again if the log has."""
        stamps, afresh = self._stamps(), self.feed.must_rebuild()
        if stamps == self._seen and (self.refused or not afresh):
            return
        self._seen = stamps
        try:
            self.feed.switch(self._load(None if afresh else self.current.id), afresh)
            self.refused = ""
            logger.info(f"Now serving model {self.current.id}.")
        except (InputError, OSError) as error:
            self.refused = error.message if isinstance(error, InputError) else str(error)
            logger.warning(f"model {self.current.id} is still served, because {self.refused}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep checking the folder, reading the log and storing snapshots, each on a thread of its own."""
        stop, feed = threading.Event(), self.feed
        works = (self.check, POLL_SECONDS), (feed.poll, EVENT_SECONDS), (feed.save_if_due, POLL_SECONDS)
        threads = [
            threading.Thread(target=repeat, args=(work, seconds, stop), name="lowcross-watcher", daemon=True)
            for work, seconds in works
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()
            feed.save_if_due(stopping=True)


def repeat(work: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    """Repeat the work until `stop` is set. Of several failures in a row, the first is logged."""
    failing = False
    while not stop.wait(seconds):
        try:
            work()
            failing = False
        except Exception as error:  # If this thread ended, the server would go on answering with stale data.
            if not failing:
                logger.exception(f"a check for a new model or new events failed: {error!r}.")
            failing = True
