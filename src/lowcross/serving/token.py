"""The token that every call which writes must have."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from lowcross.errors import Refusal


def kept_token(path: Path) -> tuple[str, Path]:
    """The token in a file that only its owner can read, and that file. The first server makes it."""
    with suppress(OSError, UnicodeError):
        if not path.exists():
            _make(path)
        status = path.stat()
        is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
        if is_private and (token := path.read_text(encoding="utf-8").strip()):
            return token, path
    # Its place is read-only, or others could know what is there.
    _make(path := Path(mkdtemp(prefix="lowcross-")) / path.name)
    return path.read_text(encoding="utf-8").strip(), path


def _make(path: Path) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.write(secrets.token_urlsafe(32))


def check_token(authorization: str, token: str | None) -> None:
    """Refuse a call unless this header of its has the token. A proxy hides who calls, so none is exempt."""
    scheme, _, given = authorization.partition(" ")
    is_right = token and secrets.compare_digest(given.encode("latin-1"), token.encode())
    if scheme.lower() != "bearer" or not is_right:
        raise Refusal(
            401, "a call that writes needs the header `Authorization: Bearer TOKEN`, with the server's token."
        )
