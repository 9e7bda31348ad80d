"""100 forced calls over 10 schemas on SmolLM2-135M through the real graph, with and without constraints.

python -m benchmarks.forced_calls
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import jsonschema
import yaml
from openai import AsyncOpenAI

from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = 10
MAX_TOKENS = 256
TARGET = 90


def string(most: int, **more: object) -> dict:
    return {"type": "string", "maxLength": most, **more}


def array(items: dict, least: int, most: int) -> dict:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def record(optional: dict | None = None, **required: dict) -> dict:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def integer(least: int, most: int) -> dict:
    return {"type": "integer", "minimum": least, "maximum": most}


TASKS = {
    "get_weather": (
        "What is the weather in Lisbon?",
        record(city=string(24), unit={"enum": ["celsius", "fahrenheit"]}),
    ),
    "set_alarm": (
        "Wake me at 6:30 every day.",
        record(hour=integer(0, 23), minute=integer(0, 59), repeat={"type": "boolean"}),
    ),
    "tag_photo": ("Tag my photo of a dog on a beach.", record(tags=array(string(12, minLength=1), 1, 4))),
    "book_table": (
        "Book a table for 4 on 9 April 2031.",
        record(date={"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"}, people=integer(1, 12)),
    ),
    "move_robot": (
        "Move two metres forward.",
        record(to=record(x=integer(-9, 9), y=integer(-9, 9)), speed={"type": "number", "minimum": 0, "maximum": 2}),
    ),
    "search-notes": ("Find my notes on tides.", record({"limit": integer(1, 50)}, query=string(30))),
    "add_contact": (
        "Add the harbour office, no phone.",
        record(name=string(20), phone={"anyOf": [string(14), {"type": "null"}]}),
    ),
    "order.items": (
        "Order 2 apples and 1 pear.",
        record(items=array({"$ref": "#/$defs/item"}, 1, 3))
        | {"$defs": {"item": record(name=string(10), count=integer(1, 9))}},
    ),
    "rate_reply": (
        "That answer was great.",
        record(kind={"const": "rating"}, stars={"enum": [1, 2, 3, 4, 5]}, comment=string(40)),
    ),
    "list_ports": ("Which ports do you know?", record()),
}


async def call(client: AsyncOpenAI, model: str, name: str, seed: int) -> tuple[bool, bool]:
    """Whether the reply ended before the limit, and whether it then holds one call that fits its schema."""
    question, schema = TASKS[name]
    reply = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        tools=[{"type": "function", "function": {"name": name, "parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": name}},
        seed=seed,
        max_tokens=MAX_TOKENS,
    )
    [choice] = reply.choices
    ended = choice.finish_reason != "length"
    try:
        [made] = choice.message.tool_calls or []
        jsonschema.validate(json.loads(made.function.arguments), schema)
    except (ValueError, jsonschema.ValidationError):
        return ended, False
    return ended, ended and made.function.name == name


async def count(url: str, model: str) -> tuple[int, int]:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=900) as client:
        results = await asyncio.gather(*(call(client, model, name, seed) for name in TASKS for seed in range(SEEDS)))
    ended, valid = map(sum, zip(*results, strict=True))
    print(f"{model:13} {ended:3} of {len(results)} ended before the limit, {valid:3} with a call that fits", flush=True)
    return ended, valid


def main() -> int:
    models = [
        {"source": MODEL, "name": name, "engine": "transformers", "constrain_tools": name == "constrained"}
        for name in ("constrained", "unconstrained")
    ]
    app = {"name": "baton", "import_path": "serve_app:build_app", "args": {"models": models}}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.yaml"
        config.write_text(yaml.safe_dump({"applications": [app]}))
        with Server.baton("--config", config) as server:
            server.wait_until_ready()
            (ended, valid), _ = [asyncio.run(count(server.url, model["name"])) for model in models]
    return int(ended < TARGET or valid < ended)


if __name__ == "__main__":
    sys.exit(main())
