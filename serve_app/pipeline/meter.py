"""What a reply's key is charged: the usage of the batches that its writer has taken."""

from collections.abc import Callable

from msgspec.structs import astuple

from deployments.contracts.events import Batch, Usage
from deployments.contracts.prompt import Prompt


class Meter:
    """A prompt counts once its first token has come, and once for all its choices, as in the reply's own `usage`."""

    def __init__(self, prompt: Prompt, charge: Callable[[Usage], None], has_output: bool) -> None:
        distinct = {id(sequence.packed_prompt): sequence.choice for sequence in reversed(prompt.sequences)}
        self._uncounted_prompts = set(distinct.values())
        self._charge = charge
        self._has_output = has_output
        self._due = Usage()
        self._charged_tokens = 0

    def add(self, batches: list[Batch], output_tokens: int) -> None:
        """Takes the first and last batches of choices, and how many tokens the whole reply has had."""
        has_ended = False
        for batch in batches:
            usage = finish.usage if (finish := batch.finish) else batch.prompt_usage
            assert usage is not None
            if batch.choice in self._uncounted_prompts:
                self._uncounted_prompts.remove(batch.choice)
                self._due.prompt_tokens += usage.prompt_tokens
                self._due.cached_tokens += usage.cached_tokens
            self._due.reasoning_tokens += usage.reasoning_tokens * self._has_output
            has_ended |= finish is not None
        if has_ended:  # Before the client hears of it, so that no whole reply is free if this replica is killed.
            self.settle(output_tokens)

    def settle(self, output_tokens: int) -> None:
        due, self._due = self._due, Usage()
        due.output_tokens = (output_tokens - self._charged_tokens) * self._has_output
        self._charged_tokens = output_tokens
        if any(astuple(due)):
            self._charge(due)
