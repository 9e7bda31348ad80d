"""The route `/v1/usage`."""

import asyncio
import csv
import io
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import InvalidRequest
from serve_app.access.policies import Policies
from serve_app.api.common.store import needed
from serve_app.http.auth import owner
from serve_app.http.body import validated
from serve_app.http.replies import Json
from serve_app.settings.validation import Lenient
from serve_app.store import usage
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.store.ledger import Ledger

MAX_ROWS = 100_000
DEFAULT_DAYS = 31

Name = Annotated[str, Field(max_length=1000, pattern="^[^\0]*$")]
Groups = Annotated[
    list[Literal["hour", "day", "key", "model"]], BeforeValidator(lambda text: text.replace(",", " ").split())
]


class _Query(Lenient):
    start: datetime | None = None
    end: datetime | None = None
    key: Name | None = None
    model: Name | None = None
    by: Groups = ["hour", "key", "model"]  # noqa: RUF012 (pydantic copies it)
    format: Literal["json", "csv"] = "json"

    def span(self) -> tuple[int, int]:
        """An hour belongs to the span in which it begins, so two spans that meet share none."""
        end = _seconds(self.end) if self.end else int(time.time()) + 1
        return _seconds(self.start) if self.start else end - DEFAULT_DAYS * 86400, end


def _seconds(moment: datetime) -> int:
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _cell(value: Any) -> Any:
    """A spreadsheet would read such a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _written(rows: list[dict[str, Any]], query: _Query) -> Response:
    for row in rows:
        for name, form in (("hour", "%FT%TZ"), ("day", "%F")):
            if name in row:
                row[name] = datetime.fromtimestamp(row[name], UTC).strftime(form)
    if query.format == "json":
        return Json({"object": "list", "data": rows})
    writer = csv.writer(text := io.StringIO())
    writer.writerows([[*query.by, *usage.COUNTS], *(map(_cell, row.values()) for row in rows)])
    return Response(text.getvalue(), media_type="text/csv")


def usage_routes(database: Database | None, ledger: Ledger, policies: Policies) -> list[BaseRoute]:
    async def read(http: Request) -> Response:
        query = validated(_Query, {name: value for name, value in http.query_params.items() if value or name == "by"})
        query.by = list(dict.fromkeys(query.by))
        key, store = policies.readable(owner(http), query.key), needed(database)
        with suppress(StoreError):  # A store that is full or read-only can still tell what it has.
            await ledger.save()
        rows = await store.read(usage.totals, query.by, query.span(), key, query.model, MAX_ROWS + 1)
        if len(rows) > MAX_ROWS:
            raise InvalidRequest(f"The usage has more than {MAX_ROWS:,} rows. Ask for a shorter time, or by day.", "by")
        return await asyncio.to_thread(_written, rows, query)

    return [Route("/v1/usage", read)]
