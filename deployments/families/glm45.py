r"""GLM-4.5 and 4.6. A turn has no end token: the model stops by writing the next role.

<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>
"""

from deployments.families.base import THINK, Family
from deployments.families.calls import Calls, TaggedArguments

FAMILY = Family(
    name="glm45",
    clues=("<tool_call>", "<arg_key>", "</arg_key>\n<arg_value>"),
    model_types=("glm4_moe",),
    end_tokens=("<|user|>", "<|observation|>", "<|endoftext|>"),
    turn_tokens=("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<tool_response>", "</tool_response>"),
    call_tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    reasoning=THINK,
    calls=Calls(
        opening=("<tool_call>",),
        after_name=("\n",),
        arguments=TaggedArguments(
            style="glm_xml",
            before_key="<arg_key>",
            after_key="</arg_key>",
            before_value={"<arg_value>": "schema"},
            after_value="</arg_value>",
        ),
        closing=("\n", "</tool_call>"),
        separator="\n",
    ),
)
