"""The routes under `/v1/recordings`."""

import asyncio
import zlib

from msgspec import Raw
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from serve_app.access.policies import Policies
from serve_app.api.common.store import needed
from serve_app.errors import NotFound
from serve_app.http.auth import owner
from serve_app.http.body import validated
from serve_app.http.replies import Json
from serve_app.recording.recorder import Recorder
from serve_app.settings.validation import Lenient
from serve_app.store import recordings
from serve_app.store.database import Database


class _Query(Lenient):
    key: str | None = Field(None, max_length=200, pattern="^[^\0]*$")
    id: str | None = None
    before: float = 2.0**40
    limit: int = Field(20, ge=1, le=100)


class RecordingRoutes:
    def __init__(self, database: Database | None, recorder: Recorder, policies: Policies) -> None:
        self._database = database
        self._recorder = recorder
        self._policies = policies

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/recordings", self.list_all),
            Route("/v1/recordings/{id:path}", self.retrieve),
            Route("/v1/recordings/{id:path}", self.delete, methods=["DELETE"]),
        ]

    async def list_all(self, http: Request) -> Response:
        query, key = await self._read(http)
        found = await needed(self._database).read(
            recordings.summaries, key, self._recorder.since, query.before, query.id, query.limit + 1
        )
        return Json(
            {"object": "list", "data": list(map(Raw, found[: query.limit])), "has_more": len(found) > query.limit}
        )

    async def retrieve(self, http: Request) -> Response:
        (_, key), given = await self._read(http), http.path_params["id"]
        if (data := await needed(self._database).read(recordings.get, key, self._recorder.since, given)) is None:
            raise self._not_found(given)
        return Response(await asyncio.to_thread(zlib.decompress, data), media_type="application/json")

    async def delete(self, http: Request) -> Response:
        (_, key), given = await self._read(http), http.path_params["id"]
        if not await needed(self._database).write(recordings.remove, key, given):
            raise self._not_found(given)
        return Json({"id": given, "object": "recording", "deleted": True})

    async def _read(self, http: Request) -> tuple[_Query, str | None]:
        query = validated(_Query, {name: value for name, value in http.query_params.items() if value})
        key = self._policies.readable(owner(http), query.key)
        await self._recorder.saved(1)
        return query, key

    def _not_found(self, given: str) -> NotFound:
        why = (
            "It may have expired, or not have been chosen" if self._recorder.settings.is_on else "The `recorder` is off"
        )
        return NotFound(f"This key can read no recording with the id {given[:100]!r}. {why}.")
