"""The model that a server answers with, replaced whenever its folder holds a new, whole one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lowcross.errors import InputError
from lowcross.model.folder import load_model, model_id
from lowcross.model.scorer import Backend
from lowcross.network.cpu import CpuBackend
from lowcross.progress import logger
from lowcross.serving.answers import Served
from lowcross.serving.event_log import open_log
from lowcross.serving.feed import Feed
from lowcross.serving.monitor import Monitor

POLL_SECONDS = 1.0  # between looks at the folder
EVENT_SECONDS = 0.1  # between looks at the event log
_MODEL_SUFFIXES = (".json", ".safetensors", ".arrow")


class Watcher:
    """Holds the `current` model. `refused` says why the folder's present content is not served, if so.

    Args:
        events: Where the event log is. By default it is a file beside the folder.
        join: Side tables that replace each model's own.
        blend: Weights that replace each model's own --blend.
    """

    def __init__(
        self,
        folder: Path,
        backend: Backend | None = None,
        events: str | None = None,
        join: Any = None,
        blend: Any = None,
    ) -> None:
        self.folder, self.join, self.blend = folder, join, blend
        self.backend = backend or CpuBackend()
        self.refused = ""
        # A symbolic link is not resolved, so it keeps its log when it is pointed at a newer model.
        named = folder if folder.name.strip(".") else folder.resolve()
        self.feed = Feed(open_log(events or f"{named}.events.sqlite"))
        self._seen = self._stamps()
        self._load()

    def _stamps(self) -> list[tuple[int, ...]]:
        try:
            files = (path for path in self.folder.iterdir() if path.suffix in _MODEL_SUFFIXES)
            return sorted((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
        except OSError:
            return []

    def _load(self) -> None:
        model, live = load_model(self.folder, self.backend)
        name = model_id(self.folder)
        if self._stamps() != self._seen:
            raise InputError(f"{self.folder} changed while it was read. Try again.")
        served = Served(
            model := model.blending(self.blend).joining(self.join), live, name, Monitor(model.pipeline, live)
        )
        with self.feed.switching(served):
            self.current = served

    def check(self) -> None:
        """Swap the folder's model in, if it has changed and is whole."""
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            self._load()
            self.refused = ""
            logger.info(f"Now serving model {self.current.id}.")
        except (InputError, OSError) as error:
            self.refused = error.message if isinstance(error, InputError) else str(error)
            logger.warning(f"model {self.current.id} is still served, because {self.refused}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep checking the folder and the event log, each on a thread of its own."""
        stop = threading.Event()
        threads = [
            threading.Thread(target=_repeat, args=(work, seconds, stop), name="lowcross-watcher", daemon=True)
            for work, seconds in ((self.check, POLL_SECONDS), (self.feed.poll, EVENT_SECONDS))
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()


def _repeat(work: Callable[[], None], seconds: float, stop: threading.Event) -> None:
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
