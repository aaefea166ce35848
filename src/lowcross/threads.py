"""Decides how many threads to use, and runs work on them."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    """The number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `work` to each item, in order. The threads end with the call, so forking stays safe."""
    workers = min(len(items), thread_count()) if len(items) > 1 else 1
    if workers == 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(workers, "lowcross-worker") as pool:
        return list(pool.map(work, items))


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield the same items, making each on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "lowcross-loader") as pool:
        item = next(items, None)
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()
