"""Reads API keys and matches secrets against them.

Each key has a name and a secret. Stored responses belong to the name, so that the secret can be rotated.
"""

import asyncio
import hashlib
import hmac
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from deployments.contracts.errors import SettingsError

logger = logging.getLogger("ray.serve")

API_KEYS = "BATON_API_KEYS"
API_KEYS_FILE = "BATON_API_KEYS_FILE"
RELOAD_S = 2.0
ANYONE = ""
"""The owner of anything that is stored while the server has no keys."""

_NAMED = re.compile(r"([\w.-]{1,64})=([^=].*)", re.ASCII)
_INCOMPLETE = re.compile(r"=.*|[\w.-]{1,22}=", re.ASCII)
"""Matches `NAME=` or `=SECRET`, as an unset shell variable leaves them.

A bare Base64 secret may also end in `=`, but one of 16 bytes or more is too long to match.
"""
_SECRET = re.compile("[!-~]+")


def listed(variable: str) -> list[str]:
    """The entries of an environment variable, which are separated by commas or whitespace."""
    return os.environ.get(variable, "").removeprefix("\ufeff").replace(",", " ").split()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _by_digest(entries: Iterable[str]) -> dict[bytes, str]:
    """Map each secret's digest to its key's name. An entry is `NAME=SECRET`, or a secret that is named by its hash."""
    names: dict[bytes, str] = {}
    for number, entry in enumerate(entries, start=1):
        if not _SECRET.fullmatch(entry) or "," in entry:
            raise SettingsError(f"API key {number} must be printable ASCII, without spaces or commas.")
        if _INCOMPLETE.fullmatch(entry):
            raise SettingsError(f"API key {number} lacks its name or its secret. Write NAME=SECRET, without spaces.")
        named = _NAMED.fullmatch(entry)
        digest = _digest(named[2] if named else entry)
        name = named[1] if named else f"key-{digest.hex()[:12]}"
        if names.setdefault(digest, name) != name:
            raise SettingsError(f"The API keys {names[digest]!r} and {name!r} have the same secret.")
    return names


class Keys:
    def __init__(self, entries: Iterable[str], file: str | None = None, has_hook: bool = False) -> None:
        """With `has_hook`, a hook names whoever has none of these keys."""
        self.has_hook = has_hook
        self._entries = list(entries)
        self._file = Path(file) if file else None
        self._names = self._read()

    def __bool__(self) -> bool:
        """Whether requests need a key. They do even if the file of keys is empty, which then lets nobody in."""
        return bool(self._names or self._file or self.has_hook)

    async def follow_file(self) -> None:
        """Reload the file of keys until cancelled. If it cannot be used, log that once and keep the current keys."""
        problem = None
        while self._file:
            await asyncio.sleep(RELOAD_S)
            try:
                self._names, problem = await asyncio.to_thread(self._read), None
            except SettingsError as error:
                if problem != (problem := str(error)):
                    logger.error("%s The keys stay as they were.", error)

    def _read(self) -> dict[bytes, str]:
        try:
            lines = self._file.read_text("utf-8-sig", errors="replace").splitlines() if self._file else []
        except OSError as error:
            raise SettingsError(f"The file of API keys {self._file} cannot be read: {error.strerror}.") from None
        given = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
        names = _by_digest(given + self._entries)
        # A name has two secrets while it is rotated.
        self.are_several = self.has_hook or len(set(names.values())) > 1
        return names

    def name(self, secret: str) -> str | None:
        """The name of the key with this secret, if any. The time taken reveals nothing about the match."""
        given = _digest(secret)
        found = [name for digest, name in self._names.items() if hmac.compare_digest(digest, given)]
        return found[0] if found else None


def keys_from_environment(has_hook: bool) -> Keys:
    return Keys(listed(API_KEYS), os.environ.get(API_KEYS_FILE), has_hook)
