"""Recognises the conversation that a prompt continues, by its prefix alone."""

from dataclasses import dataclass, field
from itertools import count

from deployments.routing.block_hashes import BLOCK
from deployments.scheduling.prefixes import PrefixSet, length

MAX_REMEMBERED = 4096
"""How many conversations that have left the cache are remembered. Their tokens are bounded too."""
_REWRITTEN_TAIL = 2 * BLOCK
"""A template may render the opening of a reply otherwise once the reply is in the history."""


@dataclass(eq=False, slots=True)
class Conversation:
    number: int
    hashes: bytes
    """Those of the last prompt that the engine got, or of the first one until then."""
    tokens: int = 0
    """That prompt and its reply."""
    owner: str | None = None
    priority: int = 0
    hint: int | None = None
    turns: int = 0
    """How many of its prompts the engine has read."""
    is_busy: bool = False
    """Whether a turn runs or is held."""
    idle_since: float = 0
    waiting_since: float | None = None
    """Set if its last turn was cancelled while held, so that a client's retry keeps its position."""
    weight: float = 1


@dataclass(eq=False, slots=True)
class Turn:
    """One call to Generate."""

    hashes: bytes
    tokens: int
    owner: str | None = None
    priority: int = 0
    waited_s: float = 0
    """How long another replica has held it."""
    hint: int | None = None
    """The hash of the client's name for its conversation, if it gave one."""
    generated: int = 0
    """The caller adds to this as tokens arrive."""
    weight: float = 1
    """Its owner's claim, relative to the other keys'."""
    conversation: Conversation = field(init=False)
    shared: int = field(init=False, default=0)
    """The tokens that repeat its conversation's last prompt."""
    cold: int = field(init=False, default=0)
    """The tokens that no resident conversation has, which the engine must therefore prefill."""
    is_expected_to_hit: bool = field(init=False, default=False)
    arrived_at: float = field(init=False, default=0)
    deadline: float = field(init=False, default=0)
    admitted_at: float | None = field(init=False, default=None)


class Conversations:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._numbers = count(1)
        self._known: PrefixSet[Conversation] = PrefixSet()
        self._gone: dict[Conversation, None] = {}
        """Those that the scheduler has let go of, oldest first."""

    def __len__(self) -> int:
        return len(self._known)

    def find(self, hashes: bytes) -> tuple[Conversation | None, int]:
        """The conversation that a prompt continues, and how much of its last prompt is repeated."""
        shared, closest = self._known.closest(hashes)
        for conversation in closest:
            before = length(conversation.hashes)
            # A prompt that leaves several histories at one point is a fork, or shares only their system prompt.
            is_edit = len(closest) == 1 and 2 * shared >= before
            if not conversation.is_busy and (shared >= before - _REWRITTEN_TAIL or is_edit):
                return conversation, shared if conversation.turns else 0
        return None, 0

    def recognise(self, turn: Turn) -> None:
        """Set the turn's conversation, which may be a new one."""
        continued, turn.shared = self.find(turn.hashes)
        turn.conversation = continued or Conversation(next(self._numbers), turn.hashes)
        self._gone.pop(turn.conversation, None)

    def remember(self, conversation: Conversation) -> None:
        self._known.put(conversation, conversation.hashes, length(conversation.hashes))

    def let_go(self, conversation: Conversation) -> None:
        """Allow a conversation to be forgotten, unless it comes back first."""
        self._gone[conversation] = None
        while self._gone and (len(self._gone) > MAX_REMEMBERED or self._known.tokens > self._max_tokens):
            del self._gone[oldest := next(iter(self._gone))]
            self._known.discard(oldest)
