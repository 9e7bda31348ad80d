"""The routes `/inspect/{api}`. Each takes that API's request, and returns what a recording of it would hold."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from serve_app.http.body import validated
from serve_app.http.inner import OVERRIDES
from serve_app.http.paths import API_PATHS
from serve_app.http.replies import Json
from serve_app.pipeline.client import Pipeline
from serve_app.recording.document import recording_of
from serve_app.settings.validation import Lenient
from serve_app.telemetry import request_log
from serve_app.telemetry.capture import Capture, PromptReady

Endpoint = Callable[[Request], Awaitable[Response]]

_WITHOUT_TRACES = {"stream": False, "background": False, "store": False}


class _Query(Lenient):
    generate: bool = True


async def _inspect(pipeline: Pipeline, api: str, create: Endpoint, http: Request) -> Response:
    entry, reply = request_log.current.get(), None
    assert entry is not None
    capture = entry.capture = entry.capture or Capture()
    capture.generates = validated(_Query, dict(http.query_params)).generate
    http.scope[OVERRIDES] = _WITHOUT_TRACES
    with suppress(PromptReady):
        reply = msgspec.Raw(bytes((await create(http)).body))
    entry.line.stage_ms = entry.stage_ms()
    recording = await pipeline.in_thread(recording_of, "", entry.line, api, capture, pipeline.catalogue)
    return Json(msgspec.structs.asdict(recording) | {"reply": reply})


def inspection_routes(pipeline: Pipeline, routes: list[BaseRoute]) -> list[BaseRoute]:
    creating = {r.path: r.endpoint for r in routes if isinstance(r, Route) and "POST" in (r.methods or ())}
    return [
        Route(f"/inspect/{api}", partial(_inspect, pipeline, api, creating[path]), methods=["POST"])
        for api, path in API_PATHS.items()
    ]
