"""gpt-oss. A reply is a series of messages, each on a channel. `<|end|>` closes a message but not the reply.

<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}<|call|>
"""

from deployments.families.base import Family
from deployments.families.calls import Calls

START, END, MESSAGE = "<|start|>", "<|end|>", "<|message|>"
CHANNEL, CONSTRAIN, CALL = "<|channel|>", "<|constrain|>", "<|call|>"
FUNCTIONS = "functions."
PYTHON = "python"
"""The one recipient whose body is raw text."""

FAMILY = Family(
    name="harmony",
    clues=(START, CHANNEL, MESSAGE),
    model_types=("gpt_oss",),
    end_tokens=("<|return|>", CALL, "<|endoftext|>"),
    turn_tokens=(START, END, MESSAGE, CHANNEL, CONSTRAIN, "<|startoftext|>"),
    layout="channels",
    calls=Calls(
        opening=(CHANNEL, f"commentary to={FUNCTIONS}"),
        after_name=(" ", CONSTRAIN, "json", MESSAGE),
        closing=(CALL,),
        separator=None,
    ),
)
