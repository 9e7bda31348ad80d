"""Keeps what each long conversation's last turn was rendered to, so that the next turn costs only what is new in it."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from sys import getsizeof
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from deployments.contracts.media import PromptImage
from deployments.contracts.prompt import Start
from deployments.contracts.request import Conversation, Message
from deployments.preprocess.history import next_call_index
from deployments.routing.block_hashes import BLOCK, hash_blocks
from deployments.runtime.memory import Cache

MIN_CHARACTERS = 8000
MIN_MESSAGES = 16
"""A conversation that reaches neither of these is rendered sooner than its last turn could be found and compared."""
_EARLIER_TURNS = 8
"""How many turns a replica may have missed, for example while another had them, and still find the conversation."""


class Extended(NamedTuple):
    token_ids: "array[int]"
    start: Start
    kept_tokens: int
    """How many leading ids are known to equal the last turn's."""
    state: Any
    """What the renderer needs for the next turn."""
    size: int
    """The bytes that `state` takes."""
    past_calls: int


class EncodedInput(NamedTuple):
    token_ids: "array[int]"
    start: Start = "raw"
    past_calls: int = 0
    block_hashes: "array[int] | None" = None
    """None unless they were at hand."""
    images: Sequence[PromptImage] = ()


class Renderer(Protocol):
    """Turns a conversation into the model's prompt, as text or as token ids with the place where the reply starts."""

    def render(self, conversation: Conversation) -> str: ...

    def encode(self, conversation: Conversation) -> tuple["array[int]", Start]: ...

    def extend(self, conversation: Conversation, last: Any) -> Extended:
        """Give the same ids as `encode`, whichever conversation `last` is the state of. It may also be None."""


class _Turn(Struct):
    key: Hashable
    state: Any
    block_hashes: "array[int]"


def _keys(messages: list[Message], seed: int) -> Iterator[Hashable]:
    """This turn's key, and then those of the turns before. A key is only a guess, since the renderer compares the text.

    A turn is known by its last assistant message, because clients often rewrite what follows that.
    """
    first = hash(next((message.content for message in messages if message.role != "system"), ""))
    for place in range(len(messages) - 1, 0, -1):
        if (message := messages[place]).role == "assistant":
            calls = [text for call in message.tool_calls for text in (call.id, call.arguments)]
            yield hash((seed, first, place, messages[place - 1].content, message.content, *calls))
    yield hash((seed, first))


class ConversationEncoder:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._turns: Cache[Hashable, _Turn] = Cache("conversations")

    def encode(self, conversation: Conversation, seed: int) -> EncodedInput:
        """`seed` is that of the block hashes."""
        messages = conversation.messages
        is_short = len(messages) < MIN_MESSAGES and sum(len(message.content) for message in messages) < MIN_CHARACTERS
        if is_short or conversation.ending == "open_turn":
            return EncodedInput(*self._renderer.encode(conversation), next_call_index(messages))
        keys = list(islice(_keys(messages, seed), 1 + _EARLIER_TURNS))
        last = self._turns.get(*keys)
        new = self._renderer.extend(conversation, last and last.state)
        block_hashes = last.block_hashes[: new.kept_tokens // BLOCK] if last else array("q")
        block_hashes += hash_blocks(new.token_ids, seed, block_hashes)
        if last:
            self._turns.discard(last.key)
        self._turns.put(keys[0], _Turn(keys[0], new.state, block_hashes), new.size + getsizeof(block_hashes))
        return EncodedInput(new.token_ids, new.start, new.past_calls, block_hashes)
