"""The errors that users are meant to see, and helpers for their wording."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Quoted text and paths are the user's own, and stay. A flag may be followed by its value.
_QUOTED = r"(?<!\w)'[^']*'|" + '"[^"]*"'
_VALUE = r"\d(?:[\w:,.-]*\w)?|(?:layer|cpu|sparse|bf16|dmy|gbk|utf-16)\b"
_FLAG = re.compile(rf"{_QUOTED}|(?<![\w/\\-])--(no-)?([a-z]+(?:-[a-z]+)*)(?: ({_VALUE}))?")
_SWITCHES = ("overwrite", "resume", "refit", "skip-bad-rows", "input-norm", "tower-norm", "replay")
_MOST_LISTED = 8  # items that a message quotes


def in_keywords(message: str) -> str:
    """A message for Python's callers, in which `--batch-size 64` has become `batch_size=64`."""

    def keyword(match: re.Match[str]) -> str:
        negated, flag, value = match.groups()
        if flag is None:
            return match[0]
        name = flag.replace("-", "_")
        if value:
            return f"{name}={value if re.fullmatch(r'[0-9.]+(e-?[0-9]+)?', value) else repr(value)}"
        return f"{name}={not negated}" if negated or flag in _SWITCHES else f"`{name}`"

    return _FLAG.sub(keyword, message)


def without_credentials(text: str) -> str:
    """The text without the `key:secret@` of any bucket's URL in it."""
    return re.sub(r"\b((?:s3a?|gs)://)(?!anonymous@)[^\s/@:]*(?::\S*?)?@(?![^\s/]*@)", r"\1", text)


class _WrittenWithFlags(BaseException):
    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))

    @property
    def message(self) -> str:
        """The message as the command and the server show it."""
        return str(self.args[0])

    def __str__(self) -> str:
        return in_keywords(self.message)


class InputError(_WrittenWithFlags, ValueError):
    """Something is wrong with the data, a setting or a model folder. The message gives the remedy."""


class Refusal(InputError):
    """A bad call to the server whose status is not the usual 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class MissingExtra(InputError, ImportError):
    """An optional dependency is needed."""


class JobError(RuntimeError):
    """A job failed through no mistake of the user's, and can be resumed."""


class Interrupted(_WrittenWithFlags, KeyboardInterrupt):
    """Training saved a checkpoint and stopped for a signal."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@contextmanager
def needs_extra(extra: str, user: str = "") -> Iterator[None]:
    """Turn a failed import into the command that mends it. `user` names what needs the import."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = f"{user} needs {error.name}, which" if user else error.name
        raise MissingExtra(f"{missing} is not installed. Run: pip install 'lowcross[{extra}]'") from None


def first_line(error: BaseException) -> str:
    """What a library's error says, without the advice or the trace that follows."""
    return str(error).strip().partition("\n")[0]


def megabytes(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


def listing(items: Iterable[object]) -> str:
    """Quote the first few items, and count the rest."""
    names = [repr(str(item)[:60]) for item in items]
    rest = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest


def suggestion(name: str, known: Iterable[str], otherwise: str = "Choose from") -> str:
    """A sentence with the known name nearest to a misspelt one, or else one that lists the names."""
    names = {item.casefold(): item for item in known}
    if close := get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    return f"{otherwise} {listing(names.values())}."
