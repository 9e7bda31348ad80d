"""Writes a database with background runs that were left in mid-reply, and the events with which the same release
finishes them. Run it once for each new format, in the release that introduces the format:

python -m tests.store.files.write_runs
"""

import asyncio
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from serve_app.store.migrate import FORMAT
from tests.support.harbour import harbour, serving
from tests.support.local import LocalGraph
from tests.support.models import load, write_script
from tests.support.scripted import PORT, TEMPLATE, call

VERSES = " ".join(f"verse {number}" for number in range(25))
SCRIPT = {
    "Chart it.": "<think>A chart.</think>" + json.dumps({"port": VERSES}),
    "Tides?": "<think>Ask.</think>" + call("harbour__tide", port="Brest") + call("harbour__tide", port="Atlantis"),
    "No port Atlantis": VERSES + call("harbour__tide", port="Cork"),
    "12:10": call("bells__ring", port="Cork"),
}
HISTORY = [
    {"role": "user", "content": "Ring."},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "At once."}]},
    {"type": "function_call", "call_id": "c1", "namespace": "bells", "name": "ring", "arguments": '{"port": "Sark"}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Rung."},
]
REQUESTS = {
    "constrained": {
        "input": "Chart it.",
        "text": {"format": {"type": "json_schema", "name": "chart", "schema": PORT}},
        "thinking_token_budget": 50,
        "top_logprobs": 1,
        "temperature": 0.5,
        "seed": 7,
        "stop": ["Finis"],
        "logit_bias": {"100": -1},
        "prompt_cache_key": "voyage",
    },
    "tool loop": {
        "input": [*HISTORY, {"role": "user", "content": "Tides?"}],
        "tools": [
            {"type": "mcp", "server_label": "harbour", "allowed_tools": ["tide"], "require_approval": "never"},
            {"type": "namespace", "name": "bells", "tools": [{"type": "function", "name": "ring", "parameters": PORT}]},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "tools": [{"type": "mcp", "server_label": "harbour"}, {"type": "namespace", "name": "bells"}],
        },
        "max_tool_calls": 5,
        "max_output_tokens": 900,
        "truncation": "auto",
    },
}


def model_in(folder, step_ms=0):
    script = write_script(folder / "script.jsonl", [{"when": when, "output": out} for when, out in SCRIPT.items()])
    return load(family="qwen3", chat_template=TEMPLATE, engine_args={"script": script, "step_ms": step_ms})


def graph_on(model, file, mcp_url):
    servers = {"harbour": {"url": f"{mcp_url}/mcp"}}
    return LocalGraph(model, store=f"sqlite:///{file}", mcp_servers=servers, response_ttl_days=365_000)


async def leave_in_mid_reply(graph, file, request):
    """The request's run goes on until the store has some of its verses. Its replica then hands it over."""
    query = "SELECT count(*) FROM event_batches WHERE response_id = ? AND instr(frames, CAST('verse' AS BLOB))"
    async with graph:
        response_id = (await graph.respond(**request, background=True))["id"]
        with closing(sqlite3.connect(file)) as connection:
            while not connection.execute(query, [response_id]).fetchone()[0]:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    return response_id


async def write(folder, target, mcp_url):
    model, kept = model_in(folder, step_ms=10), {}
    for name, request in REQUESTS.items():
        file, copy = folder / f"{name}.db", target.with_name(f"{target.name}-{name.replace(' ', '-')}.db")
        response_id = await leave_in_mid_reply(graph_on(model, file, mcp_url), file, request)
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy)])  # It refuses to replace a file.
        async with graph_on(model, shutil.copy(copy, folder), mcp_url) as graph:
            stream = await graph.http.get(f"/v1/responses/{response_id}?stream=true")
            prompts = [model.tokenizer.decode(prompt.sequences[0].prompt_ids) for prompt in graph.prompts]
        kept[name] = {"file": copy.name, "id": response_id, "prompts": prompts, "stream": stream.text}
    target.with_name(f"{target.name}-runs.json").write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, serving(harbour([]).streamable_http_app()) as url:
        asyncio.run(write(Path(temporary), Path(__file__).with_name(f"format-{FORMAT}"), url))
