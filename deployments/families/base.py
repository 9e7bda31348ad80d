"""The description of a model family."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """What models that share a prompt and output format have in common. Tokens are named by spelling."""

    name: str
    clues: tuple[str, ...] = ()
    """Texts that all stand in the family's chat templates. The family that matches with most clues wins."""
    model_types: tuple[str, ...] = ()
    """Values of `model_type` in `config.json`. They decide only if no family's clues match."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, the usual one first. Those missing from a vocabulary are skipped."""
    reasoning: tuple[str, str] | None = None
    """The markers that open and close reasoning."""
    markers: tuple[str, ...] = ()
    """The other markers that carry structure, whether or not the vocabulary calls them special."""

    @property
    def all_markers(self) -> tuple[str, ...]:
        return (*self.end_tokens, *(self.reasoning or ()), *self.markers)

    def starts_in_reasoning(self, prompt: str) -> bool:
        return self.reasoning is not None and prompt.rstrip().endswith(self.reasoning[0])
