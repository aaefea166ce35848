"""`serve`: the HTTP routes."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.requests import ClientDisconnect

from lowcross import __version__
from lowcross.deploy import requests
from lowcross.deploy.watch import Watcher
from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.scoring.scorer import Backend, Scorer

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


async def _body(request: Request) -> bytes:
    body = bytearray()
    too_large = requests.Refusal(413, f"the body is over {requests.MAX_BODY_BYTES:,} bytes. Send fewer rows.")
    if int(request.headers.get("content-length", 0)) > requests.MAX_BODY_BYTES:
        raise too_large
    with suppress(ClientDisconnect):  # a cut-off body is not JSON
        async for piece in request.stream():
            body += piece
            if len(body) > requests.MAX_BODY_BYTES:
                raise too_large
    return bytes(body)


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

    app = FastAPI(lifespan=lifespan, redoc_url=None)

    async def answer(
        request: Request, route: str, handle: Callable[[Scorer, bytes], dict[str, Any]]
    ) -> Response:
        started, served = time.perf_counter(), watcher.current
        try:
            work = worker.submit(handle, served.scorer, await _body(request))
            status, content = 200, await asyncio.wrap_future(work)
            scored.inc(len(next(iter(content.values()))))
        except InputError as error:
            status, content = getattr(error, "status", 422), {"detail": str(error)}
        answered.labels(route, status).inc()
        latency.labels(route).observe(time.perf_counter() - started)
        return Response(json.dumps(content | {"model": served.id}), status, media_type="application/json")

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

    def openapi() -> dict[str, Any]:
        description = get_openapi(title="lowcross", version=__version__, routes=app.routes)
        for path, schema in requests.schemas(watcher.current.scorer).items():
            body = {"required": True, "content": {"application/json": {"schema": schema}}}
            description["paths"][path]["post"]["requestBody"] = body
        return description

    app.openapi = openapi  # type: ignore[method-assign]
    return app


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
        uvicorn.Server(uvicorn.Config(create_app(watcher), log_level="warning", access_log=False)).run(
            [listener]
        )
