"""Paging through lists of items."""

from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from deployments.contracts.errors import InvalidRequest
from serve_app.http.body import validated
from serve_app.http.replies import Json
from serve_app.settings.validation import Lenient
from serve_app.store.records import Item, PageQuery


class _Query(Lenient):
    after: str = ""
    limit: int = Field(20, ge=1)
    order: Literal["asc", "desc"]


def read_page(http: Request, order: Literal["asc", "desc"] = "desc", most: int = 100) -> PageQuery:
    query = validated(_Query, {"order": order} | dict(http.query_params))
    if query.limit > most:
        raise InvalidRequest(f"`limit` can be at most {most}.", "limit")
    return PageQuery(query.after or None, query.limit, query.order == "asc")


def rest_of(items: list[Item], page: PageQuery) -> list[Item] | None:
    """Returns the items from the start of the page on, or None if `after` names none of them."""
    items = items if page.ascending else items[::-1]
    if page.after is None:
        return items
    return next((items[index + 1 :] for index, item in enumerate(items) if item["id"] == page.after), None)


def item_list(items: list[Item], limit: int) -> Response:
    data = items[:limit]
    # The SDK's type does not allow null here, so an empty list has empty ids.
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return Json({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit})
