"""Ingress's calls to Preprocess. A large one goes to the replica that has its conversation's tokens cached."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import Raw, Struct

from deployments.contracts.calls import SMALL_CALL_BYTES, TokenizeRequest
from deployments.contracts.errors import BatonError, Lost, Unavailable, cause_of
from deployments.contracts.request import Conversation, Message, Request, media_of
from deployments.routing.block_hashes import hash_text
from deployments.routing.choosers import by_key
from deployments.transport.envelope import Call, unpack
from deployments.transport.pool import ChannelPool, Deployment

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result", bound=Struct)

TIMEOUT_S = 510
"""For all attempts together, and any wait for a replica. It outlasts the work on the largest body."""
ATTEMPTS = 3
_MAX_SILENT_BEATS = 29
"""More than for the other stages, because a thread that renders a huge prompt can keep the heartbeats waiting."""
_KEY_CHARACTERS = 4000
_MAX_INLINE_BYTES = 2 * 2**20


def conversation_key(body: Struct) -> int | None:
    """The same for each turn of a conversation. System prompts are shared, so the first other message decides it."""
    if isinstance(body, Request):
        hint, item = body.cache_key, body.inputs[0]
    else:
        hint, item = None, body.input if isinstance(body, TokenizeRequest) else ""
    if not isinstance(item, Conversation):
        return None
    first = next((message for message in item.messages if message.role != "system"), Message("user", ""))
    media = [each.key for each in media_of([first])[:1]]
    return hash_text(hint, first.content[:_KEY_CHARACTERS], first.content[-_KEY_CHARACTERS:], *media)


class _Outcome:
    """The sink of a call that has one item."""

    def __init__(self) -> None:
        self.future: asyncio.Future[Raw | BatonError] = asyncio.get_running_loop().create_future()

    def put(self, item: Raw | BatonError) -> None:
        if not self.future.done():
            self.future.set_result(item)

    def end(self, error: BatonError | None) -> None:
        if error is not None:
            self.put(error)


class PreprocessClient:
    def __init__(self, deployment: Deployment) -> None:
        self.pool: ChannelPool[Raw] = ChannelPool(deployment, Raw, _MAX_SILENT_BEATS)

    async def call(self, call: Call, body: Struct, result_type: type[Result], route: int | None = None) -> Result:
        """`body` is the call's own before it was packed. A call whose replica is lost is made again."""
        if route is None and len(call.body) > SMALL_CALL_BYTES:
            route = conversation_key(body)
        choose = partial(by_key, key=route)
        failure = Unavailable("No replica could prepare the prompt.")
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_S):
                for _ in range(ATTEMPTS):
                    opened = self.pool.open(call, outcome := _Outcome(), choose)
                    try:
                        result = await outcome.future
                    except asyncio.CancelledError:
                        opened.cancel()
                        raise
                    if isinstance(result, Raw):
                        is_huge = len(result) > _MAX_INLINE_BYTES
                        return (
                            await asyncio.to_thread(unpack, result, result_type)
                            if is_huge
                            else unpack(result, result_type)
                        )
                    if not isinstance(result, Lost):
                        raise result
                    logger.warning("A call to Preprocess failed: %s", result)
                    failure.cause = cause_of(result)
        raise failure
