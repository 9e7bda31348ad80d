"""Caches built grammars, because an agent sends the same tools with every turn. Engines cache the compiled form."""

import asyncio
import hashlib

import msgspec

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.builder import build_grammar
from deployments.model.loading import Model
from deployments.runtime.memory import Cache


class GrammarCache:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._built: Cache[bytes, str] = Cache("grammars")

    async def grammar(self, prompt: Prompt) -> str:
        # The builder gets only the fields that form the key, so a cached grammar cannot depend on any other.
        basis = Prompt(model="", sequences=[], constraints=prompt.constraints, tools=prompt.tools, start=prompt.start)
        key = hashlib.sha256(msgspec.json.encode(basis)).digest()
        if (grammar := self._built.get(key)) is None:
            grammar = await asyncio.to_thread(build_grammar, self._model, basis)
            self._built.put(key, grammar)
        return grammar
