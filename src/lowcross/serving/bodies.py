"""Receives the bodies of requests, within limits on time and on the memory that all clients take together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import ClientDisconnect, Request

from lowcross.errors import Refusal
from lowcross.serving import connections

MAX_BODY_BYTES = 16 << 20
LEAST_BYTES_A_SECOND = 100_000
SMALL_BYTES = 64 << 10  # A body of this size always has room, so large ones cannot crowd it out.
MEMORY_BYTES = 32 << 20  # When the bodies in hand take more than this, they go to temporary files.
ROOM_BYTES = 1 << 30  # for all bodies in hand, in memory and in files
_BUSY = "the server has no room for this request now. Try again shortly."


class Bodies:
    """The bodies that are arriving, waiting or being scored. Only the event loop uses it."""

    def __init__(self) -> None:
        self.count = self.size = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[IO[bytes]]:
        """A request's whole body, which keeps its room until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        if self.count >= connections.MAX_CONNECTIONS:  # A request can outlive its connection.
            raise Refusal(503, _BUSY)
        size = 0
        self.count += 1
        try:
            with SpooledTemporaryFile() as body:
                async for piece in _pieces(request):
                    size += len(piece)
                    self.size += len(piece)
                    _check_size(size)
                    self._keep(piece, body, size)
                body.seek(0)
                yield body
        finally:
            self.count -= 1
            self.size -= size

    def _keep(self, piece: bytes, body: "SpooledTemporaryFile[bytes]", size: int) -> None:
        if size > SMALL_BYTES and self.size > ROOM_BYTES:
            raise Refusal(503, _BUSY)
        try:
            if size > SMALL_BYTES and self.size > MEMORY_BYTES:
                body.rollover()
            body.write(piece)
            body.flush()
        except OSError:
            raise Refusal(503, _BUSY) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is over {MAX_BODY_BYTES:,} bytes. Send fewer rows.")


async def _pieces(request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives. Each piece extends the deadline, to at most CLIENT_SECONDS from now."""
    now, stream = asyncio.get_running_loop().time, request.stream()
    deadline = now() + connections.CLIENT_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(stream, None)
        except TimeoutError:
            raise Refusal(408, "the body arrived too slowly. Send it again, without pauses.") from None
        except ClientDisconnect:
            raise Refusal(400, "the connection closed before the body had arrived.") from None
        if piece is None:
            return
        deadline = min(deadline + len(piece) / LEAST_BYTES_A_SECOND, now() + connections.CLIENT_SECONDS)
        yield piece
