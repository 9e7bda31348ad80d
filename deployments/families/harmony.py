"""gpt-oss: messages on channels. `<|end|>` closes a message but not the reply."""

from deployments.families.base import Family

FAMILY = Family(
    name="harmony",
    clues=("<|start|>", "<|channel|>", "<|message|>"),
    model_types=("gpt_oss",),
    end_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
    markers=("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"),
)
