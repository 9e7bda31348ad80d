"""The routes under `/v1/batches`."""

import time
from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import InvalidRequest
from serve_app.access.policies import granted
from serve_app.api.batches.files import no_file
from serve_app.api.common.field_types import Metadata
from serve_app.api.common.paging import item_list, read_page
from serve_app.api.common.store import needed, storable, storable_page
from serve_app.batches.manager import BatchManager
from serve_app.errors import NotFound, RateLimited
from serve_app.events import Fields
from serve_app.http.auth import owner
from serve_app.http.body import read_body, validated
from serve_app.http.paths import API_PATHS, POOLING_APIS
from serve_app.http.replies import Json
from serve_app.settings.validation import Lenient
from serve_app.store import batches, uploads
from serve_app.store.database import Database
from serve_app.store.records import new_id
from serve_app.telemetry import request_log

MAX_OPEN_BATCHES = 100
ENDPOINTS = (*API_PATHS.values(), *POOLING_APIS)
_TIMES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


def _endpoint(given: str) -> str:
    if given not in ENDPOINTS:
        raise ValueError(f"it must be one of {', '.join(ENDPOINTS)}")
    return given


class BatchBody(Lenient):
    input_file_id: str
    endpoint: Annotated[str, AfterValidator(_endpoint)]
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,2}h$")
    metadata: Metadata | None = None

    def batch(self) -> Fields:
        now = int(time.time())
        return {
            "id": new_id("batch"),
            "object": "batch",
            **self.model_dump(),
            "status": "validating",
            "created_at": now,
            "expires_at": now + int(self.completion_window[:-1]) * 3600,
            **dict.fromkeys(["errors", "output_file_id", "error_file_id", *(f"{name}_at" for name in _TIMES)]),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            "usage": {
                **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }


def _shown(batch: Fields | None, given: str) -> Response:
    if batch is None:
        raise NotFound(f"There is no batch with the id {given[:100]!r}.")
    return Json(batch)


class BatchRoutes:
    def __init__(self, database: Database | None, manager: BatchManager | None) -> None:
        self._database = database
        self._manager = manager

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/batches", self.create, methods=["POST"]),
            Route("/v1/batches", self.list_all),
            Route("/v1/batches/{id}", self.retrieve),
            Route("/v1/batches/{id}/cancel", self.cancel, methods=["POST"]),
        ]

    async def create(self, http: Request) -> Response:
        body, database = await read_body(http, partial(validated, BatchBody)), needed(self._database)
        if (file := await database.read(uploads.get, owner(http), storable(body.input_file_id))) is None:
            raise no_file(body.input_file_id, "input_file_id")
        if file["purpose"] != "batch":
            raise InvalidRequest("`input_file_id` names the result of a batch.", "input_file_id")
        batch, limits = body.batch(), granted.get()
        encoded = limits.model_dump_json(exclude_unset=True).encode() if limits else None
        if not await database.write(batches.create, owner(http), batch, encoded, MAX_OPEN_BATCHES):
            raise RateLimited(f"A key may have {MAX_OPEN_BATCHES} batches that have not ended.")
        request_log.note_id(batch["id"], is_reply=True)
        needed(self._manager).wake()
        return Json(batch)

    async def list_all(self, http: Request) -> Response:
        page = read_page(http)
        query = storable_page(page)
        if (found := await needed(self._database).read(batches.page, owner(http), query)) is None:
            return _shown(None, page.after or "")
        return item_list(found, page.limit)

    async def retrieve(self, http: Request) -> Response:
        given = http.path_params["id"]
        return _shown(await needed(self._database).read(batches.get, owner(http), storable(given)), given)

    async def cancel(self, http: Request) -> Response:
        given = http.path_params["id"]
        batch = await needed(self._database).write(batches.cancel, owner(http), storable(given))
        needed(self._manager).wake()
        return _shown(batch, given)
