"""The methods that Python callers reach through a handle. Each takes an API's request body, and returns its reply's."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.types import ASGIApp

from deployments.contracts.errors import InvalidRequest
from serve_app.http.inner import InnerRequest
from serve_app.http.paths import API_PATHS

Body = Mapping[str, Any]


def _plain(value: Any) -> Any:
    """An SDK's objects, and what Ray Data makes of a column."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


class Calls:
    _app: ASGIApp

    async def post(
        self, path: str, body: Body, *, api_key: str | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """Any route that takes JSON. With `stream` in the body, it returns a generator of the stream's events."""
        try:
            data = json.dumps(body, default=_plain).encode()  # msgspec would turn a NaN into null.
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"The request body cannot be written as JSON: {error}.") from None
        given = {**(headers or {}), **({"authorization": f"Bearer {api_key}"} if api_key else {})}
        request = InnerRequest(self._app, path, data, given)
        if isinstance(body, Mapping) and body.get("stream") and path in API_PATHS.values():
            return request.events()
        reply = await request.whole()
        if request.status != 200:
            raise request.failure
        return msgspec.json.decode(reply) if reply.startswith(b"{") else reply.decode()

    async def chat(self, body: Body, **options: Any) -> Any:
        return await self.post(API_PATHS["chat"], body, **options)

    async def completions(self, body: Body, **options: Any) -> Any:
        return await self.post(API_PATHS["completions"], body, **options)

    async def responses(self, body: Body, **options: Any) -> Any:
        return await self.post(API_PATHS["responses"], body, **options)

    async def messages(self, body: Body, **options: Any) -> Any:
        return await self.post(API_PATHS["messages"], body, **options)

    async def embeddings(self, body: Body, **options: Any) -> Any:
        return await self.post("/v1/embeddings", body, **options)

    async def rerank(self, body: Body, **options: Any) -> Any:
        return await self.post("/v1/rerank", body, **options)

    async def score(self, body: Body, **options: Any) -> Any:
        return await self.post("/score", body, **options)
