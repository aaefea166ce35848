"""Keeps a call to its number of threads, and runs work on them."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import pyarrow as pa
from threadpoolctl import ThreadpoolController

from lowcross.cpus import allowed_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_STREAMED = 4  # items at a time, since each takes tens of megabytes
_asked: ContextVar[int] = ContextVar("lowcross.threads")  # by the current call; 0 for the default
_ending: ContextVar[ExitStack] = ContextVar("lowcross.limits")  # what is undone when that call ends
_all_asked: list[int] = []  # by every running call


def thread_count() -> int:
    """How many threads to use. A thread that a call has started follows the strictest running call."""
    return _asked.get(min(_all_asked, default=0)) or allowed_cpus()


class LibraryThreads:
    """Another library's thread count. Calls may overlap, and the last to end gives the host its own back.

    Args:
        per_thread: Whether each thread has a count of its own, which it must set and restore itself.
    """

    def __init__(
        self, read: Callable[[], int], write: Callable[[int], None], per_thread: bool = False
    ) -> None:
        self._read, self._write, self._per_thread = read, write, per_thread
        self._lock, self._host = threading.Lock(), 0
        self._counts: list[int] = []

    @contextmanager
    def limited(self, threads: int | None) -> Iterator[None]:
        """Use this many threads. The default never raises a count that the host has set lower."""
        with self._lock:
            current = self._read()
            self._host = self._host if self._counts else current
            self._counts.append(count := threads or min(self._host, allowed_cpus()))
            self._set(count if self._per_thread else min(self._counts))
        try:
            yield
        finally:
            with self._lock:
                self._counts.remove(count)
                self._set(self._host if self._per_thread else min(self._counts, default=self._host))

    def _set(self, count: int) -> None:
        if count != self._read():
            self._write(count)


@cache
def _libraries() -> list[tuple[LibraryThreads, int | None]]:
    """Arrow and NumPy's BLAS, each with any fixed number of threads that it is held to.

    After every product, the threads of a BLAS with its own pool spin for a tenth of a second, on cores that
    ours need. Our products through it are small, so it gets one thread.
    """
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [(LibraryThreads(pa.cpu_count, pa.set_cpu_count), None)] + [
        (
            LibraryThreads(blas.get_num_threads, blas.set_num_threads),
            1 if blas.info().get("threading_layer") == "pthreads" else None,
        )
        for blas in libraries
    ]


_finding = threading.Lock()  # Two calls that start together must share one list of libraries.


@contextmanager
def limited(threads: int | None, small: bool = False) -> Iterator[None]:
    """Keep the block to this many threads or else, as within another such block, to that one's number.

    `small` work never wakes Arrow's or BLAS's threads, and is spared the time that limiting those takes.
    """
    threads = threads or _asked.get(0)
    with _finding:
        libraries = [] if small else _libraries()
    with ExitStack() as stack:
        stack.callback(_asked.reset, _asked.set(threads))
        stack.callback(_ending.reset, _ending.set(stack))
        if threads:
            _all_asked.append(threads)
            stack.callback(_all_asked.remove, threads)
        for library, fixed in libraries:
            stack.enter_context(library.limited(fixed or threads))
        yield


def limit_too(library: LibraryThreads, threads: int | None = None) -> None:
    """Bring a library that was loaded late under the running `limited` block, or to so many threads."""
    if stack := _ending.get(None):
        stack.enter_context(library.limited(threads or _asked.get()))


def _pool(workers: int, threads_each: int = 1) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "lowcross-worker", _asked.set, (threads_each,))


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `work` to each item, in order. The threads end with the call, so forking stays safe."""
    workers = min(len(items), thread_count()) if len(items) > 1 else 1
    if workers == 1:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    waiting = deque(enumerate(items))

    def take_turns() -> None:
        with suppress(IndexError):
            while True:
                index, item = waiting.popleft()
                try:
                    results[index] = work(item)
                except Exception as error:
                    errors[index] = error
                    waiting.clear()

    with _pool(workers - 1) as pool:
        for _ in range(workers - 1):
            pool.submit(take_turns)
        try:
            take_turns()
        finally:
            waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def streamed(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Apply `work` to a stream of large items on a few threads, and yield the results in order."""
    threads, items = thread_count(), iter(items)
    first = list(islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, chain(first, items))
        return
    workers = min(threads, _MOST_STREAMED)
    with _pool(workers, threads // workers) as pool:
        running = deque(pool.submit(work, first.pop(0)) for _ in range(2))
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Do some work on a second thread while the block runs or, without such a thread, after it."""
    if thread_count() == 1:
        yield
        work()
        return
    with _pool(1) as pool:
        done = pool.submit(work)
        yield
        done.result()


def prefetched(items: Iterator[Item], ahead: int = 1) -> Generator[Item, None, None]:
    """Yield the same items. Given a second thread, so many are made on it while an earlier one is in use."""
    if thread_count() == 1:
        yield from items
        return
    with ThreadPoolExecutor(1, "lowcross-loader") as pool:
        item, coming = next(items, None), deque[Future]()
        while item is not None:
            coming.extend(pool.submit(next, items, None) for _ in range(ahead - len(coming)))
            yield item
            item = coming.popleft().result()
