"""Keeps compiled kernels on disk as Numba does, and also reads the folders that cannot be written.

Numba passes over those, so that a read-only container would compile again what its image already holds.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from glob import glob
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache
from numba.core.runtime import rtsys

# They name NUMBA_CACHE_DIR, the package's __pycache__ and the user's cache.
_LOCATORS = CompileResultCacheImpl._locator_classes[:3]


def _load(cache: Any, signature: Any, context: Any) -> Any:
    """Numba's own way first imports all that its compiler knows, of which a kernel needs only the runtime."""
    rtsys.initialize(context)
    return cache._load_overload(signature, context)


def _cache_type(locators: list[type], **methods: Callable[..., None]) -> type:
    """Numba's cache in the first of these folders that will do.

    A kernel's name holds a checksum of its source. So the file's time, which images round, plays no part.
    """
    methods["get_source_stamp"] = lambda _: None
    locators = [type(locator.__name__, (locator,), methods) for locator in locators]
    storage = type("Storage", (CompileResultCacheImpl,), {"_locator_classes": locators})
    return type("Cache", (FunctionCache,), {"_impl_class": storage, "load_overload": _load})


_WRITABLE = _cache_type(_LOCATORS)
_READABLE = [_cache_type([locator], ensure_cache_path=lambda _: None) for locator in _LOCATORS]


class KernelCache(NullCache):
    """It takes the place of a Numba function's own cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _opened(self, cache_type: type) -> Any:
        with suppress(RuntimeError):  # There is no such folder.
            return cache_type(self._function)
        return NullCache()

    @cached_property
    def _writable(self) -> Any:
        return self._opened(_WRITABLE)

    @cached_property
    def _caches(self) -> list[Any]:
        others = (cache for cache in map(self._opened, _READABLE) if cache.cache_path)
        return [self._writable, *(cache for cache in others if not os.access(cache.cache_path, os.W_OK))]

    def load_overload(self, signature: Any, context: Any) -> Any:
        for cache in self._caches:
            with suppress(OSError):  # The folder is another user's.
                if compiled := cache.load_overload(signature, context):
                    return compiled
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._writable.save_overload(signature, compiled)

    def awaits_kernel(self) -> bool:
        """Whether the kernel can be kept, and is not in any folder yet."""
        pattern = f"*{self._function.__qualname__}*.nbi"
        kept = (glob(pattern, root_dir=cache.cache_path) for cache in self._caches)  # noqa: PTH207
        return bool(self._writable.cache_path) and not any(kept)
