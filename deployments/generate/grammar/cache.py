"""Remembering built grammars, since an agent sends the same tools with every turn. Engines cache the compiling."""

import asyncio
import hashlib

import msgspec
from cachetools import LRUCache

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.builder import build_grammar
from deployments.model.loading import Model

MOST_BYTES = 64 * 2**20
_ENTRY_BYTES = 300


class GrammarCache:
    def __init__(self, model: Model, most_bytes: int = MOST_BYTES) -> None:
        self._model = model
        self._built: LRUCache[bytes, str] = LRUCache(most_bytes, lambda grammar: len(grammar) + _ENTRY_BYTES)

    async def grammar(self, prompt: Prompt) -> str:
        # The builder sees nothing that is not in the key.
        basis = Prompt(model="", sequences=[], shape=prompt.shape, tools=prompt.tools, start=prompt.start)
        key = hashlib.sha256(msgspec.json.encode(basis)).digest()
        if (grammar := self._built.get(key)) is None:
            grammar = await asyncio.to_thread(build_grammar, self._model, basis)
            if len(grammar) <= self._built.maxsize // 8:
                self._built[key] = grammar
        return grammar
