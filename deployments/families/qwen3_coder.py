r"""Qwen3-Coder and Qwen3.5.

<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>
"""

from dataclasses import replace

from deployments.families import qwen3
from deployments.families.calls import Calls, TaggedArguments

FAMILY = replace(
    qwen3.FAMILY,
    name="qwen3_coder",
    clues=("<tool_call>", "<function=", "<parameter="),
    model_types=("qwen3_5", "qwen3_5_moe"),
    calls=Calls(
        # A section of one call, since models leave the outer tag out at times.
        section=(("<tool_call>", "\n"), ("\n", "</tool_call>")),
        per_section="one",
        opening=("<function=",),
        after_name=(">", "\n"),
        arguments=TaggedArguments(
            style="qwen_xml", before_key="<parameter=", after_key=">", after_value="</parameter>", frame="\n"
        ),
        closing=("\n", "</function>"),
        separator="\n",
    ),
)
