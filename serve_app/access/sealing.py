"""Encrypts ("seals") reasoning, so that a client can carry it from turn to turn."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from deployments.contracts.errors import SettingsError, Unavailable

SEALING_KEYS = "BATON_SEALING_KEYS"
UNOPENED = "was changed, belongs to another API key, or was sealed with a key that this server lacks"

_PREFIX = "baton1."
"""Of a blob that belongs to no API key, and opens for any."""
_OWNED_PREFIX = "baton2."
_SHORTEST_KEY = 16


@lru_cache(maxsize=64)
def _cipher(secret: str) -> AESSIV:
    # SIV needs no nonce, so a replica that takes over a run encrypts the same reasoning to the same bytes.
    return AESSIV(hashlib.sha512(secret.encode()).digest())


def is_sealed(blob: str) -> bool:
    """Whether Baton made this blob. Clients also send back blobs that other servers gave them."""
    return blob.startswith((_PREFIX, _OWNED_PREFIX))


class Sealer:
    """Encrypts with the first key, and decrypts with any. The operator's keys come before the one in the store."""

    def __init__(
        self, secrets: Sequence[str], stored: Callable[[], str | None] | None = None, owner: Callable[[], str] = str
    ) -> None:
        """`stored` returns the store's key, or None until the store has been reached.

        `owner` returns the name of the caller's API key. What is sealed for one name opens for no other.
        """
        if any(len(secret) < _SHORTEST_KEY for secret in secrets):
            raise SettingsError(f"Each key in {SEALING_KEYS} needs at least {_SHORTEST_KEY} characters.")
        self._secrets = secrets
        self._stored = stored
        self._owner = owner

    def of(self, owner: str) -> "Sealer":
        return Sealer(self._secrets, self._stored, lambda: owner)

    @property
    def has_key(self) -> bool:
        return bool(self._keys())

    def _keys(self) -> list[str]:
        return [*self._secrets, *filter(None, [self._stored and self._stored()])]

    def seal(self, text: str) -> str | None:
        """Encrypt the text, or return None if there is no key."""
        if not (keys := self._keys()):
            return None
        prefix, bound = (_OWNED_PREFIX, [owner.encode()]) if (owner := self._owner()) else (_PREFIX, None)
        return prefix + base64.urlsafe_b64encode(_cipher(keys[0]).encrypt(text.encode(), bound)).decode()

    def open(self, blob: str) -> str | None:
        """Decrypt the blob, or return None if no key fits."""
        bound = [self._owner().encode()] if blob.startswith(_OWNED_PREFIX) else None
        for key in self._keys():
            with suppress(InvalidTag, ValueError):
                return _cipher(key).decrypt(base64.urlsafe_b64decode(blob.partition(".")[2]), bound).decode()
        if self._stored and not self._stored():
            raise Unavailable("The key that opens sealed reasoning is in the response store, which is unavailable.")
        return None
