"""What the commands that ask a running server share."""

import argparse
import os
import re
from typing import Any, BinaryIO

import httpx2

from deployments.contracts.errors import BatonError, Unavailable

_TIMEOUT_S = 120


def printable(text: str) -> str:
    """Spells out the control characters, with which a model's or a client's text could take over a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def ask(
    options: argparse.Namespace, path: str, body: Any = None, file: BinaryIO | None = None, **query: str | None
) -> httpx2.Response:
    secret = (options.api_key or os.environ.get("BATON_API_KEY") or "").strip()
    if not re.fullmatch("[!-~]*", secret):
        raise BatonError("The API key must be printable ASCII, without spaces.")
    url = options.url.rstrip("/").removesuffix("/v1")
    try:
        response = httpx2.request(
            "GET" if body is None else "POST",
            url + path,
            params={name: value for name, value in query.items() if value is not None},
            json=None if file else body,
            data=body if file else None,
            files={"file": file} if file else None,
            headers={"authorization": f"Bearer {secret}"} if secret else {},
            timeout=_TIMEOUT_S,
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Unavailable(f"{url} cannot be reached: {error}. Name the server with --url.") from None
    if response.is_success:
        return response
    if response.status_code == 401:
        raise BatonError("The server needs a valid API key. Give it with --api-key or in BATON_API_KEY.")
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"{url} answered with HTTP {response.status_code}."
    raise (Unavailable if response.status_code in (429, 500, 502, 503, 504) else BatonError)(printable(message))
