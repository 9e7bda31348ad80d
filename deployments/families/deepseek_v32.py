"""DeepSeek V3.2.

<｜DSML｜function_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

from dataclasses import replace

from deployments.families import deepseek_v31
from deployments.families.calls import Calls, TaggedArguments

FAMILY = replace(
    deepseek_v31.FAMILY,
    name="deepseek_v32",
    clues=("<｜Assistant｜>", "｜DSML｜", "invoke name="),
    model_types=("deepseek_v32",),
    call_tokens=(),
    inner_tokens=("｜DSML｜",),
    calls=Calls(
        section=(("<｜DSML｜function_calls>", "\n"), ("\n", "</｜DSML｜function_calls>")),
        opening=('<｜DSML｜invoke name="',),
        after_name=('">', "\n"),
        arguments=TaggedArguments(
            style="deepseek_xml",
            before_key='<｜DSML｜parameter name="',
            after_key='"',
            before_value={'string="true">': "string", 'string="false">': "json"},
            after_value="</｜DSML｜parameter>",
        ),
        closing=("\n", "</｜DSML｜invoke>"),
        separator="\n",
    ),
)
