"""Caches built grammars, because an agent sends the same tools with every turn. Engines cache the compiled form."""

import hashlib

import msgspec

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.probe import probe
from deployments.model.loading import Model
from deployments.runtime.lanes import Lanes
from deployments.runtime.memory import Cache


class GrammarCache:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._built: Cache[bytes, str] = Cache("grammars")
        self._lanes = Lanes(1)

    async def grammar(self, prompt: Prompt) -> str:
        # The builder gets only the fields that form the key, so a cached grammar cannot depend on any other.
        basis = Prompt(model="", sequences=[], constraints=prompt.constraints, tools=prompt.tools, start=prompt.start)
        key = hashlib.sha256(msgspec.json.encode(basis)).digest()
        if (grammar := self._built.get(key)) is None:
            if tenant := prompt.affinity.tenant:
                probe.share()
            grammar = await self._lanes.in_thread(tenant, self._build, key, basis)
        return grammar

    def _build(self, key: bytes, basis: Prompt) -> str:
        if (grammar := self._built.get(key)) is None:  # A request before it in the lane may have had the same.
            self._built.put(key, grammar := build_grammar(self._model, basis))
        return grammar
