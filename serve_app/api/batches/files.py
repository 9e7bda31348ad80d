"""The routes under `/v1/files`."""

import asyncio
from typing import Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Message, Receive, Scope, Send

from deployments.contracts.errors import InvalidRequest, RequestTooLarge
from deployments.runtime.lanes import Lanes
from serve_app.api.common.paging import item_list, read_page
from serve_app.api.common.store import needed, storable, storable_page
from serve_app.batches.files import FileWriter, chunks_of
from serve_app.batches.manager import BatchManager
from serve_app.errors import ClientLeft, NotFound, TooSlow
from serve_app.events import Fields
from serve_app.http.auth import owner
from serve_app.http.body import validated
from serve_app.http.replies import Json
from serve_app.settings.validation import Lenient
from serve_app.store import uploads
from serve_app.store.database import Database
from serve_app.telemetry import request_log

MAX_FILE_BYTES = 200 * 2**20
UPLOAD_TIMEOUT_S = 600
_FORM_BYTES = 2**16


class _Form(Lenient):
    purpose: Literal["batch"]
    seconds: int | None = Field(None, ge=3600, le=2**31, alias="expires_after[seconds]")


def no_file(given: str, param: str | None = None) -> NotFound:
    return NotFound(f"There is no file with the id {given[:100]!r}.", param)


def _bounded(http: Request) -> Request:
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await http.receive()
        if (size := size + len(message.get("body", b""))) > MAX_FILE_BYTES + _FORM_BYTES:
            raise RequestTooLarge(f"A file can have {MAX_FILE_BYTES // 2**20} MiB.", "file")
        return message

    return Request(http.scope, receive)


class FileRoutes:
    def __init__(self, database: Database | None, manager: BatchManager | None) -> None:
        self._database = database
        self._manager = manager
        self._lanes = Lanes(2)
        """Each upload waits in a temporary file until it is whole."""

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/files", self.upload, methods=["POST"]),
            Route("/v1/files", self.list_all),
            Route("/v1/files/{id}", self.retrieve),
            Route("/v1/files/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/files/{id}/content", self.content),
        ]

    async def upload(self, http: Request) -> Response:
        await needed(self._database).admit()
        try:
            async with (
                self._lanes.of(owner(http) or "*"),
                asyncio.timeout(UPLOAD_TIMEOUT_S),
                _bounded(http).form(max_files=1, max_fields=8, max_part_size=1000) as form,
            ):
                if not isinstance(file := form.get("file"), UploadFile):
                    raise InvalidRequest("`file` is required, as a part of multipart/form-data.", "file")
                return Json(await self._store(owner(http), file, validated(_Form, dict(form))))
        except TimeoutError:
            raise TooSlow(f"The file did not arrive within {UPLOAD_TIMEOUT_S} s.") from None
        except ClientDisconnect:
            raise ClientLeft("The client left before it had sent the whole file.") from None

    async def list_all(self, http: Request) -> Response:
        page, purpose = read_page(http, most=10_000), http.query_params.get("purpose")
        query = storable_page(page)
        found = await needed(self._database).read(uploads.page, owner(http), purpose and storable(purpose), query)
        if found is None:
            raise no_file(page.after or "", "after")
        return item_list(found, page.limit)

    async def retrieve(self, http: Request) -> Response:
        return Json(await self._found(http))

    async def content(self, http: Request) -> Response:
        file = await self._found(http)
        headers = {"content-length": str(file["bytes"]), "x-content-type-options": "nosniff"}
        return _Download(chunks_of(needed(self._database), file["id"]), 200, headers, "application/octet-stream")

    async def delete(self, http: Request) -> Response:
        if not await needed(self._database).write(
            uploads.expire, owner(http), storable(given := http.path_params["id"])
        ):
            raise no_file(given)
        await needed(self._manager).purge()
        return Json({"id": given, "object": "file", "deleted": True})

    async def _found(self, http: Request) -> Fields:
        given = http.path_params["id"]
        if (file := await needed(self._database).read(uploads.get, owner(http), storable(given))) is None:
            raise no_file(given)
        return file

    async def _store(self, key: str, file: UploadFile, form: _Form) -> Fields:
        await request_log.reserve((file.size or 0) // 4)
        writer = FileWriter(database := needed(self._database), key, form.purpose)
        while data := await file.read(uploads.CHUNK_BYTES):
            await writer.write(data)
        await writer.flush()
        keep_s = min(form.seconds or needed(self._manager).keep_s, needed(self._manager).keep_s)
        name = (file.filename or "")[:255].encode(errors="replace").decode()
        return await database.write(
            uploads.finish, request_log.note_id(writer.id, is_reply=True), name, writer.size, keep_s
        )


class _Download(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve cancels the task if the client leaves, so nothing needs to listen for that."""
        await self.stream_response(send)
