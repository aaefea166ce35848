"""Scores requests in more processes when they have to wait, since one interpreter cannot fill two cores.

The server alone speaks HTTP, writes the event log and loads models. A worker is sent a copy of its model and
its live state, and follows the log from there. It answers only once it has applied all that the server
had, so no answer tells who gave it. Whatever a worker fails at, the server does itself.
"""

import asyncio
import gc
import logging
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, cast

from lowcross.arrays import reuse_freed_memory
from lowcross.cpus import resident_memory, spare_memory
from lowcross.progress import logger
from lowcross.serving.answers import Answer, Served
from lowcross.serving.feed import Feed
from lowcross.serving.monitor import Monitor
from lowcross.serving.watch import EVENT_SECONDS, Watcher, repeat
from lowcross.threads import limited

WAITING_REQUESTS = 50  # One more worker starts after so many requests in a row have had to wait.
LONG_WAIT = 0.25  # seconds. One request that waits so long is enough.
_REHEARSED_BYTES = 1 << 20

Handler = Callable[[Served, bytes], Answer]


def collect_garbage_seldom() -> None:
    """A request makes thousands of objects and hardly a cycle, and what was imported never dies."""
    gc.freeze()
    gc.set_threshold(20_000)


class Worker:
    """The server's end of a worker. One thread uses it at a time."""

    def __init__(self) -> None:
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import work; work()"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the server, which finishes the requests in hand.
        )
        self._monitor: Monitor | None = None

    def _call(self, *message: Any) -> Any:
        """The reply, or None if the process has ended."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return None

    def load(self, watcher: Watcher, rehearsal: tuple[Handler, bytes] | None) -> None:
        """Give it the present model. The `rehearsal` loads its kernels, so that no request waits for that."""
        self._monitor, follower = watcher.feed.copy()
        if self._call(None, watcher.open_log, follower) and rehearsal:
            self._call(*rehearsal, 0)

    def has(self, served: Served) -> bool:
        """Whether it has this model. Each load of a model has a monitor of its own."""
        return served.monitor is self._monitor

    def answer(self, served: Served, handle: Handler, body: bytes, position: int) -> Answer | None:
        """The answer after the log's entries up to this position, if it can give one."""
        if not (self.has(served) and (reply := self._call(handle, body, position))):
            return None
        served.monitor.add_counts(reply[1])
        return cast(Answer, reply[0])

    def close(self) -> None:
        """End the process, which holds nothing that the server lacks."""
        self.process.kill()
        with suppress(OSError):
            self.process.__exit__(None, None, None)


class Scorers:
    """The server itself and up to `most` workers, each for one request at a time. It is the event loop's."""

    def __init__(self, watcher: Watcher, most: int) -> None:
        self._watcher, self._most = watcher, most
        self.workers: list[Worker] = []
        self.threads = ThreadPoolExecutor(1 + most, "lowcross-server")
        # None is the server, which comes first because that spares the request a way there and back.
        self._free = asyncio.PriorityQueue[tuple[int, Worker | None]]()
        self._free.put_nowait((0, None))
        self._waited = self._loading = 0
        self._rehearsal: tuple[Handler, bytes] | None = None

    @property
    def are_busy(self) -> bool:
        return self._free.empty()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Worker | None]:
        """Wait until one is free."""
        self._waited = self._waited + 1 if self.are_busy else 0
        if self._waited >= WAITING_REQUESTS:
            self._add_worker()
        asked = time.monotonic()
        while (worker := (await self._free.get())[1]) and not worker.has(self._watcher.current):
            self._load(worker)
        try:
            if time.monotonic() - asked >= LONG_WAIT:
                self._add_worker()
            yield worker
        finally:
            self._set_free(worker)

    def answer(self, worker: Worker | None, handle: Handler, served: Served, body: bytes) -> Answer:
        """Score a request in its turn, on one of the `threads`."""
        if worker and (answer := worker.answer(served, handle, body, self._watcher.feed.follower.position)):
            return answer
        answer = handle(served, body)
        if len(body) <= _REHEARSED_BYTES:
            self._rehearsal = handle, body
        return answer

    def _add_worker(self) -> None:
        if self._loading:
            return
        self._waited = 0
        live = self._watcher.current.live
        growth = max(live.spec.memory - live.state.nbytes, 0) if live else 0
        needed = 3 * resident_memory() + (2 + len(self.workers)) * growth  # Sending the state takes copies.
        if len(self.workers) < self._most and self._watcher.feed.can_read and needed < spare_memory():
            with suppress(OSError):
                self.workers.append(Worker())
                self._load(self.workers[-1])

    def _load(self, worker: Worker) -> None:
        def finish(loading: "asyncio.Future[None]") -> None:
            self._loading -= 1
            if (error := loading.exception()) or worker.process.returncode is not None:
                # Trying for ever would slow the server down. But pickle also fails, by chance, if a request
                # adds to one of the model's caches meanwhile.
                self._most -= "changed size" not in str(error)
                worker.close()
            self._set_free(worker)

        self._loading += 1
        loading = self.threads.submit(worker.load, self._watcher, self._rehearsal)
        asyncio.wrap_future(loading).add_done_callback(finish)

    def _set_free(self, worker: Worker | None) -> None:
        if worker and worker.process.returncode is not None:
            self.workers.remove(worker)
            logger.warning("a process that scored requests has ended. The others take its share.")
        else:
            self._free.put_nowait((worker.process.pid if worker else 0, worker))

    @contextmanager
    def running(self) -> Iterator[None]:
        """The workers end with the block."""
        try:
            yield
        finally:
            for worker in self.workers:
                worker.process.kill()
            self.threads.shutdown()
            for worker in self.workers:
                worker.close()


def work() -> None:
    """A worker's program. It ends when the server does, however that ends."""
    messages, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    logger.setLevel(logging.CRITICAL)  # The server meets the same faults, and tells of them.
    reuse_freed_memory()
    collect_garbage_seldom()
    feed: Feed | None = None

    def poll() -> None:
        if feed:
            feed.poll()

    threading.Thread(target=repeat, args=(poll, EVENT_SECONDS, threading.Event()), daemon=True).start()
    with limited(1), suppress(EOFError, BrokenPipeError):
        while True:
            handle, *message = pickle.load(messages)
            if handle is None:
                feed = Feed(message[0](), message[1])
            assert feed
            replies.write(_reply(feed, handle, *message) if handle else pickle.dumps(True))
            replies.flush()


def _reply(feed: Feed, handle: Handler, body: bytes, position: int) -> bytes:
    monitor = feed.follower.served.monitor
    with suppress(Exception):  # The server will meet the same error, and knows what to say.
        if feed.follower.position < position:
            feed.poll()
        if feed.follower.position >= position:
            return pickle.dumps((handle(feed.follower.served, body), monitor.take_counts()))
    monitor.take_counts()
    return pickle.dumps(None)
