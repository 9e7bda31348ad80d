"""A model that reasons and calls tools as Qwen3 does, on SmolLM2's tokenizer."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.models import load, write_script

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
PATCH = '*** Begin Patch\n+"naïve" \\ 🌊\n*** End Patch'
SAGA = " ".join(f"verse {number}" for number in range(60))


def call(name, ensure_ascii=False, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=ensure_ascii)}\n</tool_call>"


SCRIPT = {
    "hello": "<think>A greeting.</think>Ahoy, 🌊 sailor.",
    "Both ports?": "<think>Two calls.</think>Looking." + call("get_tide", port="Brest") + call("get_tide", port="Cork"),
    "12:10": "11:40 and 12:10.",
    "Patch it.": call("apply_patch", ensure_ascii=True, input=PATCH),
    "Chart it.": call("charts__draw", port="Cork"),
    "Say nothing.": "",
    "Sing.": f"<think>{SAGA}</think>{SAGA}" + call("apply_patch", input=SAGA) + call("get_tide", port="Brest"),
}


@cache
def script_file():
    folder = tempfile.mkdtemp(prefix="baton-script-")
    atexit.register(shutil.rmtree, folder)
    return write_script(Path(folder) / "script.jsonl", [{"when": when, "output": out} for when, out in SCRIPT.items()])


def scripted_settings(**engine_args):
    return {"family": "qwen3", "chat_template": TEMPLATE, "engine_args": {"script": script_file(), **engine_args}}


def scripted_model(name="m", **engine_args):
    return load(name=name, **scripted_settings(**engine_args))
