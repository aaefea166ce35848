"""The model that a server answers with, replaced whenever its folder holds a new, whole one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.scoring.cpu import CpuBackend
from lowcross.scoring.folder import FILES, MANIFEST, load_model, model_id
from lowcross.scoring.scorer import Backend, Scorer

POLL_SECONDS = 1.0


class Served(NamedTuple):
    """A request takes this once, so its answer and the id that it carries belong together."""

    scorer: Scorer
    id: str


class Watcher:
    """Holds the `current` model. `refused` says why the folder's present content is not served, if so."""

    def __init__(self, folder: Path, backend: Backend | None = None) -> None:
        self.folder, self.backend, self.refused = folder, backend or CpuBackend(), ""
        self._seen = self._stamps()
        self.current = self._load()

    def _stamps(self) -> list[tuple[int, ...]]:
        try:
            return [
                (s.st_ino, s.st_size, s.st_ctime_ns)
                for s in ((self.folder / name).stat() for name in (MANIFEST, *FILES))
            ]
        except OSError:
            return []

    def _load(self) -> Served:
        served = Served(load_model(self.folder, self.backend), model_id(self.folder))
        if self._stamps() != self._seen:
            raise InputError(f"{self.folder} changed while it was read. Try again.")
        return served

    def check(self) -> None:
        """Swap the folder's model in, if it has changed and is whole."""
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            self.current, self.refused = self._load(), ""
            logger.info(f"Now serving model {self.current.id}.")
        except (InputError, OSError) as error:
            self.refused = str(error)
            logger.warning(f"model {self.current.id} is still served, because {error}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep checking on another thread."""
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(POLL_SECONDS):
                self.check()

        thread = threading.Thread(target=watch, name="lowcross-watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
