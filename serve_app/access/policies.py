"""What each API key may do."""

from contextvars import ContextVar
from fnmatch import fnmatchcase
from hashlib import sha256

from msgspec.structs import replace

from deployments.contracts.request import Decoding
from serve_app.access.keys import Keys
from serve_app.errors import NotPermitted
from serve_app.settings.sharing import KeyPolicy

granted: ContextVar[KeyPolicy | None] = ContextVar("granted", default=None)
"""The limits that the `authenticate` hook gave the current request."""


def _is_listed(name: str, patterns: list[str] | None) -> bool:
    return patterns is None or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Policies:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.set({})

    def set(self, given: dict[str, KeyPolicy]) -> None:
        self._default = default = given.get("*") or KeyPolicy()
        self._named = {
            name: default.model_copy(update=own.model_dump(exclude_unset=True)) for name, own in given.items()
        }
        self.has_admin = self._keys.has_hook or any(policy.admin for policy in self._named.values())
        self._has_own_caches = self._keys.has_hook or any(policy.own_cache for policy in self._named.values())

    def of(self, name: str) -> KeyPolicy:
        policy = self._named.get(name, self._default)
        return policy.model_copy(update=own.model_dump(exclude_unset=True)) if (own := granted.get()) else policy

    def tenant(self, name: str) -> str | None:
        """The name, if there are other keys to protect. A server with one key or none pays nothing for isolation."""
        return name if self._keys.are_several else None

    def is_admin(self, name: str) -> bool:
        """On a server without keys, everybody is."""
        return not self._keys or self.of(name).admin

    def readable(self, name: str, wanted: str | None) -> str | None:
        """The key whose records `name` gets when it asks for those of `wanted`. None stands for all keys."""
        if self.is_admin(name):
            return wanted
        if wanted not in (None, name):
            raise NotPermitted("Only an admin key can read what belongs to another key.", "key")
        return name

    def may_use_model(self, name: str, model: str) -> bool:
        return _is_listed(model, self.of(name).models)

    def may_use_tool_server(self, name: str, server: str) -> bool:
        return _is_listed(server, self.of(name).tool_servers)

    def confined(self, name: str, decoding: Decoding) -> Decoding:
        """A request's settings with no more priority than its key has, and the salt of its key's prefix cache."""
        policy = self.of(name)
        is_bound = self._keys.are_several or "min_priority" in policy.model_fields_set
        if is_bound and decoding.priority < policy.min_priority:
            decoding = replace(decoding, priority=policy.min_priority)
        # The other keys' salts are hashed too. Or one of them could send the salt of a key that has its own cache.
        if policy.own_cache or (self._has_own_caches and decoding.cache_salt):
            salt = repr([name if policy.own_cache else None, decoding.cache_salt])
            decoding = replace(decoding, cache_salt=sha256(salt.encode()).hexdigest())
        return decoding
