"""GLM-4.5 and 4.6. A turn has no end token: the model stops by writing the next role."""

from deployments.families.base import Family

FAMILY = Family(
    name="glm45",
    clues=("<tool_call>", "<arg_key>", "</arg_key>\n<arg_value>"),
    model_types=("glm4_moe",),
    end_tokens=("<|user|>", "<|observation|>", "<|endoftext|>"),
    reasoning=("<think>", "</think>"),
    markers=(
        "<tool_call>",
        "</tool_call>",
        "<tool_response>",
        "</tool_response>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ),
)
