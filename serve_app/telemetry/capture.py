"""What is kept of a request while it runs, if it may be recorded or is being inspected."""

from dataclasses import dataclass, field

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Event
from deployments.contracts.prompt import Prompt


@dataclass
class Round:
    """One prompt, and by choice what has come of it. A tool loop has several."""

    prompt: Prompt
    token_ids: dict[int, list[int]] = field(default_factory=dict)
    events: dict[int, list[Event]] = field(default_factory=dict)

    def add(self, batch: Batch) -> None:
        self.token_ids.setdefault(batch.choice, []).extend(batch.token_ids)
        self.events.setdefault(batch.choice, []).extend(batch.events)


@dataclass
class Capture:
    is_wanted: bool = False
    """Whether it is recorded even if nothing goes wrong."""
    generates: bool = True
    body: bytes | bytearray | None = None
    error: str | None = None
    rounds: list[Round] = field(default_factory=list)


class PromptReady(BatonError):
    """Ends a request whose capture asks only for the prompt."""
