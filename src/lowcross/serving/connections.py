"""Limits on a client's connection, which uvicorn alone would let stall for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_SECONDS = 10.0  # for a client to send its headers, to go on with its body, or to read an answer
IDLE_SECONDS = 75  # between two requests. Load balancers reuse a connection for 60.
GRACE_SECONDS = 5.0  # for the requests in hand to finish when the server is stopped
MAX_CONNECTIONS = 1000
MAX_AHEAD_BYTES = 1 << 20  # of further requests, sent before the present one is answered


class Connection(H11Protocol):
    """An HTTP connection that is cut when its client keeps it waiting. `bodies.py` times the body."""

    _timer: asyncio.TimerHandle | None = None
    _since = 0.0  # when the timer was set
    _is_idle = False  # whether nothing has come since the last answer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            # Cut the client that has stalled longest, so that stalled clients cannot shut new ones out.
            others: Any = self.connections
            waiting = [other for other in others if other._waits_for_client()]
            oldest = min(waiting, key=lambda other: other._since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._is_idle and not self.transport.get_write_buffer_size():
            self._set_timer()
        self._is_idle = False
        super().data_received(data)
        if len(self.conn.trailing_data[0]) > MAX_AHEAD_BYTES:
            self.transport.abort()

    def on_response_complete(self) -> None:
        self._set_timer()
        self._is_idle = not self.conn.trailing_data[0]
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(GRACE_SECONDS, self.transport.abort)

    def _in_application(self) -> bool:
        """Whether a route has a request of this connection, and could send its answer."""
        return self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused

    def _waits_for_client(self) -> bool:
        return not self._in_application() or self.cycle.more_body

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._since = self.loop.time()
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def _expire(self) -> None:
        if self._in_application():
            self._set_timer()
        elif not self._is_idle or self.transport.get_write_buffer_size():  # uvicorn closes an idle one.
            self.transport.abort()  # Closing would wait until the client has read everything.
