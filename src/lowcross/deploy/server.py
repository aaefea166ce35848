"""`serve`: the HTTP routes."""

import asyncio
import json
import math
import socket
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse

from lowcross import __version__
from lowcross.deploy import connections, requests
from lowcross.deploy.bodies import Bodies
from lowcross.deploy.docs_page import docs_page
from lowcross.deploy.watch import Watcher
from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.scoring.scorer import Backend, Scorer

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_REFUSAL_HEADERS = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}

Handler = Callable[[Scorer, bytes], requests.Answer]


def create_app(watcher: Watcher) -> FastAPI:
    """The application. Requests are scored one at a time, off the event loop, which keeps memory flat."""
    worker, registry = ThreadPoolExecutor(1, "lowcross-scorer"), prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    answered = prometheus.Counter("lowcross_requests", "Requests", ["route", "status"], registry=registry)
    scored = prometheus.Counter("lowcross_rows", "Rows scored", registry=registry)
    latency = prometheus.Histogram(
        "lowcross_request_seconds", "Time to answer", ["route"], buckets=_BUCKETS, registry=registry
    )
    model = prometheus.Info("lowcross_model", "The model being served", registry=registry)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with worker, watcher.watching():
            yield

    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)
    bodies, turn = Bodies(), asyncio.Lock()

    async def handled(request: Request, handle: Handler, scorer: Scorer) -> requests.Answer:
        async with bodies.receive(request) as body:
            waits = turn.locked()
            async with turn:
                if waits and await request.is_disconnected():
                    raise requests.Refusal(400, "the connection closed before the request's turn came.")
                return await asyncio.wrap_future(worker.submit(lambda: handle(scorer, body.read())))

    async def answer(request: Request, route: str, handle: Handler) -> Response:
        started, served = time.perf_counter(), watcher.current
        try:
            status, (content, rows) = 200, await handled(request, handle, served.scorer)
            scored.inc(rows)
        except InputError as error:
            status, content = getattr(error, "status", 422), {"detail": str(error)}
            # The worker's future and the error refer to each other, which would keep the parsed body alive.
            traceback.clear_frames(error.__traceback__)
        answered.labels(route, status).inc()
        latency.labels(route).observe(time.perf_counter() - started)
        text = json.dumps(content | {"model": served.id})
        return Response(text, status, _REFUSAL_HEADERS.get(status), "application/json")

    @app.post("/predict", description="Returns `probabilities`, one for each row, and the `model`'s id.")
    async def predict(request: Request) -> Response:
        return await answer(request, "/predict", requests.predict)

    @app.post(
        "/rank",
        description="Returns the candidates' `ranking`: `index` and `probability`, best first.",
    )
    async def rank(request: Request) -> Response:
        return await answer(request, "/rank", requests.rank)

    @app.get("/health", description="The model being served and, if a newer one was refused, why.")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "model": watcher.current.id, "refused": watcher.refused or None}

    @app.get("/metrics", description="Prometheus metrics.")
    async def metrics() -> Response:
        model.info({"id": watcher.current.id})
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(docs_page(openapi()))

    def openapi() -> dict[str, Any]:
        description = get_openapi(title="lowcross", version=__version__, routes=app.routes)
        for path, schema in requests.schemas(watcher.current.scorer).items():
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
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=math.ceil(2 * connections.GRACE_SECONDS),  # for a request being scored
    )
    return uvicorn.Server(config)


def serve(folder: Path, host: str, port: int, backend: Backend) -> None:
    """Answer requests until Ctrl-C or SIGTERM."""
    watcher = Watcher(folder, backend)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    logger.info(
        f"Serving model {watcher.current.id} on http://{host}:{listener.getsockname()[1]} (see /docs)."
    )
    with listener, suppress(KeyboardInterrupt):
        http_server(create_app(watcher)).run([listener])
