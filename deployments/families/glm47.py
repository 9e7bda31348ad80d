"""GLM-4.7: GLM-4.5's calls without the newlines."""

from dataclasses import replace

from deployments.families import glm45

FAMILY = replace(
    glm45.FAMILY,
    name="glm47",
    clues=("<tool_call>", "<arg_key>", "</arg_key><arg_value>"),
    model_types=("glm4_moe_lite",),
)
