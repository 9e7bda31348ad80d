"""The prompt of a call that carries only some of a request's choices, or that is made again."""

from msgspec.structs import replace

from deployments.contracts.prompt import Prompt, Sequence


def remainder(prompt: Prompt, sequences: list[Sequence], waited_s: float | None) -> Prompt:
    """`waited_s` is how long ago the first attempt began, or None if this is the first or a token has arrived since."""
    affinity = prompt.affinity
    if sequences and sequences[0].packed_prompt != prompt.sequences[0].packed_prompt:
        # The hashes describe the first input. With them, Generate would take this one for the same conversation.
        affinity = replace(affinity, packed_hashes=b"")
    if waited_s is not None:
        affinity = replace(affinity, waited_s=(affinity.waited_s or 0) + waited_s)
    return replace(prompt, sequences=sequences, affinity=affinity)
