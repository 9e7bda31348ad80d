"""GLM-4.7: GLM-4.5's calls without the newlines.

<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>
"""

from dataclasses import replace

from deployments.families import glm45

FAMILY = replace(
    glm45.FAMILY,
    name="glm47",
    clues=("<tool_call>", "<arg_key>", "</arg_key><arg_value>"),
    model_types=("glm4_moe_lite",),
    calls=replace(glm45.FAMILY.calls, after_name=(), closing=("</tool_call>",), separator=""),
)
