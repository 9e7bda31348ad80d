"""Caches built grammars, because an agent sends the same tools with every turn. Engines cache the compiled form."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import TypeVar

import msgspec
from cachetools import LRUCache

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.builder import build_grammar
from deployments.model.loading import Model

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 300

Key = TypeVar("Key")
Value = TypeVar("Value")


class SizedLRUCache(LRUCache[Key, Value]):
    """An LRU cache that is bounded in bytes."""

    def __init__(self, max_bytes: int, size: Callable[[Value], int]) -> None:
        super().__init__(max_bytes, lambda value: size(value) + _ENTRY_BYTES)

    def put_if_small(self, key: Key, value: Value) -> None:
        """Store the value unless it would take over an eighth of the cache, so that one cannot evict all others."""
        if self.getsizeof(value) <= self.maxsize // 8:
            self[key] = value


class GrammarCache:
    def __init__(self, model: Model, max_bytes: int = MAX_BYTES) -> None:
        self._model = model
        self._built: SizedLRUCache[bytes, str] = SizedLRUCache(max_bytes, len)

    async def grammar(self, prompt: Prompt) -> str:
        # The builder gets only the fields that form the key, so a cached grammar cannot depend on any other.
        basis = Prompt(model="", sequences=[], constraints=prompt.constraints, tools=prompt.tools, start=prompt.start)
        key = hashlib.sha256(msgspec.json.encode(basis)).digest()
        if (grammar := self._built.get(key)) is None:
            grammar = await asyncio.to_thread(build_grammar, self._model, basis)
            self._built.put_if_small(key, grammar)
        return grammar
