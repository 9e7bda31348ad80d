"""Ingress's calls to Preprocess.

A call costs more than preparing a short prompt. So small asks that come in one turn of the loop share one, which
happens only while Ingress is busy. A large ask has its own, to the replica that has its conversation's tokens cached.
"""

import asyncio
import contextvars
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from deployments.contracts.asks import SMALL_BYTES, Ask, AskAlone
from deployments.contracts.request import Conversation, Request
from deployments.routing.block_hashes import hash_text

Call = Callable[[int | None, list[bytes]], Awaitable[list[Any]]]

MAX_SHARING = 16
_KEY_CHARACTERS = 4000


def conversation_key(ask: Ask) -> int | None:
    """The same for each turn. System prompts are shared, so it is the first other message that tells them apart."""
    item, hint = ask.arguments[0], None
    if isinstance(item, Request):
        hint, item = item.cache_key, item.inputs[0]
    if not isinstance(item, Conversation):
        return None
    first = next((message.content for message in item.messages if message.role != "system"), "")
    return hash_text(hint, first[:_KEY_CHARACTERS], first[-_KEY_CHARACTERS:])


class _Shared:
    def __init__(self, call: Call) -> None:
        self.asks: list[bytes] = []
        self.is_sent = False
        self.waiting = 0
        # In a request's own context, Serve would cancel the call when that request's client leaves.
        self.task = asyncio.create_task(self._send(call), context=contextvars.Context())

    async def _send(self, call: Call) -> list[Any]:
        self.is_sent = True
        return await call(None, self.asks)


class Asker:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._gathering: _Shared | None = None

    async def ask(self, ask: Ask) -> Any:
        pickled = pickle.dumps(ask, pickle.HIGHEST_PROTOCOL)
        # A model in an application of its own may have to be loaded first.
        can_share = len(pickled) <= SMALL_BYTES and ask.external is None
        if can_share and not isinstance(answer := await self._share(pickled), AskAlone):
            return answer
        [answer] = await self._call(conversation_key(ask), [pickled])
        return answer

    async def _share(self, pickled: bytes) -> Any:
        shared = self._gathering
        if shared is None or shared.is_sent or not shared.waiting or len(shared.asks) == MAX_SHARING:
            shared = self._gathering = _Shared(self._call)
        place = len(shared.asks)
        shared.asks.append(pickled)
        shared.waiting += 1
        try:
            return (await asyncio.shield(shared.task))[place]
        finally:
            shared.waiting -= 1
            if not shared.waiting:
                shared.task.cancel()
                if self._gathering is shared:
                    self._gathering = None
