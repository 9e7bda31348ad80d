"""API keys. What is stored belongs to a key's name, so its secret can be rotated."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable

from deployments.contracts.errors import SettingsError

API_KEYS = "BATON_API_KEYS"
ANYONE = ""
"""The owner of what is stored while there are no keys."""

_NAMED = re.compile(r"([\w.-]{1,64})=([^=].*)", re.ASCII)
_HALF = re.compile(r"=.*|[\w.-]{1,22}=", re.ASCII)
"""Of a named key, as from an unset variable. Base64 of 16 bytes or more is longer."""
_SECRET = re.compile("[!-~]+")


def listed(variable: str) -> list[str]:
    """The entries of a variable, between commas or whitespace."""
    return os.environ.get(variable, "").removeprefix("\ufeff").replace(",", " ").split()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


class Keys:
    def __init__(self, entries: Iterable[str]) -> None:
        """Each entry is `NAME=SECRET` or a bare secret, whose name is then made from it."""
        self._names: dict[bytes, str] = {}
        for number, entry in enumerate(entries, start=1):
            if not _SECRET.fullmatch(entry) or "," in entry:
                raise SettingsError(f"API key {number} must be printable ASCII, without spaces or commas.")
            if _HALF.fullmatch(entry):
                raise SettingsError(
                    f"API key {number} lacks its name or its secret. Write NAME=SECRET, without spaces."
                )
            named = _NAMED.fullmatch(entry)
            digest = _digest(named[2] if named else entry)
            name = named[1] if named else f"key-{digest.hex()[:12]}"
            if self._names.setdefault(digest, name) != name:
                raise SettingsError(f"The API keys {self._names[digest]!r} and {name!r} have the same secret.")

    def __bool__(self) -> bool:
        return bool(self._names)

    def name(self, secret: str) -> str | None:
        """Takes the same time whichever key matches, and however nearly."""
        given = _digest(secret)
        found = [name for digest, name in self._names.items() if hmac.compare_digest(digest, given)]
        return found[0] if found else None
