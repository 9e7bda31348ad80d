"""Answering one line of a batch, as a request of its own."""

import asyncio
import random
import uuid

import msgspec
from starlette.types import ASGIApp

from deployments.contracts.errors import Unavailable
from serve_app.batches import lines
from serve_app.errors import RateLimited
from serve_app.http.inner import BatchLine, InnerRequest
from serve_app.http.openai_errors import error_body
from serve_app.settings.sharing import KeyPolicy
from serve_app.store.batches import Answer, Claim, Line
from serve_app.store.usage import UsageRow, this_hour

RETRY_WAITS_S = (0.5, 1, 2, 4, 8, 15, *[30] * 20)
"""A line fails once the server has been unable to answer it for ten minutes. For its key's limits it waits for ever."""

_WRITER = uuid.uuid4().hex


async def answer_line(app: ASGIApp, batch: Claim, endpoint: str, line: Line) -> Answer:
    custom_id, body = lines.request_of(line)
    limits = KeyPolicy.model_validate_json(batch.limits) if batch.limits else None
    waits = iter(RETRY_WAITS_S)
    while True:
        request = InnerRequest(app, endpoint, body, {}, BatchLine(batch.id, batch.owner, limits))
        reply = await request.whole(background=False)
        error = None if request.status == 200 else request.failure
        if isinstance(error, RateLimited):
            await asyncio.sleep(error.retry_after_s + random.random())
        elif isinstance(error, Unavailable) and (wait_s := next(waits, None)):
            await asyncio.sleep(wait_s * random.uniform(0.5, 1.5))
        else:
            break
    entry, charge = request.entry, None
    assert entry is not None
    if entry.uncharged:
        charge = UsageRow(this_hour(), batch.owner, entry.line.model, _WRITER, 1).plus(*entry.uncharged)
    response = {"status_code": request.status, "request_id": entry.line.id, "body": msgspec.Raw(reply or b"null")}
    problem = (error_body(error)["error"]["code"] or "invalid_request", error.message) if error else None
    return Answer(line.number, error is not None, lines.result(line.number, custom_id, response, problem), charge)
