"""The one error that users are meant to see, and helpers for its wording."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something is wrong with the data, a setting or a model folder. The message gives the remedy."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items, and count the rest."""
    names = [repr(str(item)[:60]) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name nearest to a misspelt one, or else the names to choose from."""
    names = {item.casefold(): item for item in known}
    if close := get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    return f"Choose from {listing(names.values())}."
