"""`serve`: the HTTP routes."""

import asyncio
import json
import math
import os
import socket
import time
import traceback
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from prometheus_client.registry import Collector

from lowcross import __version__
from lowcross.errors import InputError, Refusal, listing
from lowcross.model.scorer import Backend
from lowcross.network.cpu import CpuBackend
from lowcross.progress import logger
from lowcross.serving import answers, connections, recommending
from lowcross.serving.answers import Answer, Served
from lowcross.serving.bodies import Bodies
from lowcross.serving.docs_page import docs_page
from lowcross.serving.token import check_token, kept_token
from lowcross.serving.watch import Watcher, server_file
from lowcross.serving.workers import Handler, Scorers, collect_garbage_seldom
from lowcross.threads import thread_count

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_REFUSAL_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


class _ModelMetrics(Collector):
    """The figures of whichever model is being served."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def collect(self) -> Iterator[prometheus.Metric]:
        return self.watcher.current.monitor.metrics()


def create_app(watcher: Watcher, token: str | None = None, explore: float = 0.0, workers: int = 0) -> FastAPI:
    """The application. Events have a thread of their own, so a slow event log holds up no score.

    Without a token it refuses every call that writes. Under load it starts up to so many `workers`.
    """
    registry = prometheus.CollectorRegistry()
    registry.register(_ModelMetrics(watcher))
    prometheus.ProcessCollector(registry=registry)
    answered = prometheus.Counter("lowcross_requests", "Requests", ["route", "status"], registry=registry)
    scored = prometheus.Counter("lowcross_rows", "Rows scored", registry=registry)
    taken = prometheus.Counter("lowcross_events", "Events taken", registry=registry)
    scorers = Scorers(watcher, workers)
    writer, writing = ThreadPoolExecutor(1, "lowcross-server"), asyncio.Lock()
    processes = prometheus.Gauge("lowcross_processes", "The server and its workers", registry=registry)
    processes.set_function(lambda: 1 + len(scorers.workers))
    latency = prometheus.Histogram(
        "lowcross_request_seconds", "Time to answer", ["route"], buckets=_BUCKETS, registry=registry
    )
    model = prometheus.Info("lowcross_model", "The model being served", registry=registry)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with scorers.running(), writer, watcher.watching():
            yield

    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)
    bodies = Bodies()

    async def take_turn(request: Request, served: Served, handle: Handler, writes: bool) -> Answer:
        """A body is read only in its turn, which keeps memory flat."""
        async with bodies.receive(request) as body:
            waits = writing.locked() if writes else scorers.are_busy
            async with writing if writes else scorers.turn() as worker:
                if waits and await request.is_disconnected():
                    raise Refusal(400, "the connection closed before the request's turn came.")
                run = handle if writes else partial(scorers.answer, worker, handle)
                threads = writer if writes else scorers.threads
                return await asyncio.wrap_future(threads.submit(lambda: run(served, body.read())))

    async def answer(request: Request, route: str, handle: Handler, writes: bool = False) -> Response:
        started, served = time.perf_counter(), watcher.current
        authorization, keys = request.headers.get("authorization", ""), {"model": served.id}
        try:
            if writes:
                check_token(authorization, token)
            result = await take_turn(request, served, handle, writes)
            if result.shown:
                check_token(authorization, token)
                recording = writer.submit(watcher.feed.record, served, result.shown)
                keys = {"request": await asyncio.wrap_future(recording)} | keys
            (taken if writes else scored).inc(result.rows)
            status, text = 200, result.with_keys(keys)
        except InputError as error:
            status = error.status if isinstance(error, Refusal) else 422
            text = json.dumps({"detail": error.message} | keys).encode()
            # The thread's future and the error refer to each other, which would keep the parsed body alive.
            traceback.clear_frames(error.__traceback__)
        except Exception:
            answered.labels(route, 500).inc()
            raise
        answered.labels(route, status).inc()
        latency.labels(route).observe(time.perf_counter() - started)
        return Response(text, status, _REFUSAL_HEADERS.get(status), "application/json")

    @app.post(
        "/predict",
        description="Returns `probabilities`, one for each row, and the `model`'s id."
        " With several labels or a blend, `outputs` holds every output."
        " Send `reasons` to get that many of the columns or crosses that moved each row most.",
    )
    async def predict(request: Request) -> Response:
        return await answer(request, "/predict", answers.predict)

    @app.post(
        "/rank",
        description="Returns the candidates' `ranking`: `index` and every output, best first."
        " `top_k` keeps the best few, and `reasons` adds the columns or crosses that moved each most."
        " With `record`, the ranking is stored as shown, and the answer has its `request` id.",
    )
    async def rank(request: Request) -> Response:
        return await answer(request, "/rank", answers.rank)

    @app.post(
        "/recommend",
        description="Returns the catalogue's best `items` for a `context`, each with its `score`, best first."
        " `where`, `exclude`, `at_most` and `repeats` say which may be among them."
        " `reasons` and `record` are as in /rank.",
    )
    async def recommend(request: Request) -> Response:
        return await answer(request, "/recommend", partial(recommending.recommend, explore=explore))

    @app.post(
        "/events",
        description="Takes `rows` that were shown, with their labels, or outcomes of a recorded `request`."
        " Each event, and each batch's `id`, counts only once.",
    )
    async def events(request: Request) -> Response:
        return await answer(request, "/events", lambda _, body: watcher.feed.post_events(body), writes=True)

    def table_route(role: str) -> None:
        @app.post(
            f"/{role}s", description=f"Adds or replaces `rows` of the side table of {role}s.", name=f"{role}s"
        )
        async def table_rows(request: Request) -> Response:
            return await answer(
                request, f"/{role}s", lambda _, body: watcher.feed.post_table_rows(role, body), writes=True
            )

    table_route("item")
    table_route("user")

    @app.get(
        "/health", description="The model being served, why a newer one was refused, and the log's state."
    )
    async def health() -> dict[str, Any]:
        served, problem = watcher.current, watcher.feed.problem
        report = {
            "status": "degraded" if problem else "ok",
            "model": served.id,
            "refused": watcher.refused or None,
        }
        if served.live:
            memory = "full" if served.live.state.forgotten else "ok"
            return report | {
                "stale": served.monitor.stale,
                "event_log": problem or "ok",
                "live_memory": memory,
            }
        return report | ({"event_log": problem} if problem else {})

    @app.get("/metrics", description="Prometheus metrics.")
    def metrics() -> Response:
        model.info({"id": watcher.current.id})
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(docs_page(openapi()))

    def openapi() -> dict[str, Any]:
        description = get_openapi(title="lowcross", version=__version__, routes=app.routes)
        for path, schema in answers.schemas(watcher.current.model).items():
            body = {"required": True, "content": {"application/json": {"schema": schema}}}
            description["paths"][path]["post"]["requestBody"] = body
        return description

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def http_server(app: FastAPI) -> uvicorn.Server:
    """A server for the application, with limits on its connections."""
    config = uvicorn.Config(
        app,
        http=connections.Connection,
        ws="none",
        timeout_keep_alive=connections.IDLE_SECONDS,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=math.ceil(2 * connections.GRACE_SECONDS),  # for a request being scored
    )
    return uvicorn.Server(config)


def serve(
    folder: Path,
    host: str,
    port: int,
    backend: Backend,
    token: str | None = None,
    explore: float = 0.0,
    **sources: Any,
) -> None:
    """Answer requests until Ctrl-C or SIGTERM. `sources` are a `Watcher`'s own arguments."""
    collect_garbage_seldom()
    watcher = Watcher(folder, backend, **sources)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not (token := token or os.environ.get("LOWCROSS_TOKEN")):
        token, path = kept_token(server_file(folder, "token"))
        logger.info(f"Calls that write need the token in {path.absolute()}")
    logger.info(
        f"Serving model {watcher.current.id} on http://{host}:{listener.getsockname()[1]} (see /docs)."
    )
    if required := answers.required_columns(watcher.current.model):
        logger.info(f"A row to score needs {listing(required)}.")
    workers = thread_count() - 1 if isinstance(backend, CpuBackend) else 0
    with listener, suppress(KeyboardInterrupt):
        http_server(create_app(watcher, token, explore, workers)).run([listener])
