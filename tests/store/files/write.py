"""Writes a database of the current format, and what must come out of it. Run it once for each new format:

python -m tests.store.files.write
"""

import asyncio
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from serve_app.store.migrate import FORMAT
from tests.support.local import LocalGraph, until
from tests.support.scripted import PORT, scripted_model

TOOLS = [{"type": "function", "name": "get_tide", "parameters": PORT}, {"type": "custom", "name": "apply_patch"}]
RULES = "Mind the tide. " * 40
LOG = [{"role": "user", "content": f"Day {day}."} | ({"id": "msg_day"} if day % 4 == 0 else {}) for day in range(10)]


async def fill(graph):
    graph.http.headers["authorization"] = "Bearer secret"
    first = await graph.respond(metadata={"ship": "Nao"}, top_logprobs=1)
    second = await graph.respond("Both ports?", tools=TOOLS, previous_response_id=first["id"])
    results = [
        {"type": "function_call_output", "call_id": c["call_id"], "output": "12:10"} for c in second["output"][2:]
    ]
    third = (await graph.respond(results, previous_response_id=second["id"], background=True, stream=True))[-1][
        "response"
    ]
    await graph.http.delete(f"/v1/responses/{second['id']}")
    conversation = await graph.post(
        "/v1/conversations", items=[{"role": "user", "content": "Hi."}], metadata={"a": "b"}
    )
    fourth = await graph.respond("Patch it.", tools=TOOLS, conversation=conversation["id"])
    # These two are long enough to share their input, tools and instructions.
    fifth = await graph.respond(LOG[:9], tools=TOOLS, instructions=RULES, max_output_tokens=4)
    events = await graph.respond(
        LOG, tools=TOOLS, instructions=RULES, max_output_tokens=4, background=True, stream=True
    )
    sixth = events[-1]["response"]
    ended = first, third, fourth, fifth, sixth
    paths = [f"/v1/responses/{r['id']}{tail}" for r in ended for tail in ("", "/input_items")]
    paths += [f"/v1/responses/{r['id']}?stream=true" for r in (third, sixth)]
    paths += [f"/v1/conversations/{conversation['id']}{tail}" for tail in ("", "/items")]
    bodies = {path: (await graph.http.get(path)).raise_for_status().text for path in paths}
    sealed = {"type": "reasoning", "encrypted_content": first["output"][0]["encrypted_content"]}
    prompts = []
    for request in (
        {"previous_response_id": third["id"]},
        {"previous_response_id": fourth["id"]},
        {"previous_response_id": sixth["id"]},
        {"input": [sealed, {"role": "user", "content": "hello"}]},
    ):
        await graph.respond(**request, store=False)
        prompts.append([request, graph.last_prompt()])
    running = await graph.respond("Sing.", tools=TOOLS, instructions=RULES, background=True)
    await until(lambda: graph.state.manager._leases.leased[running["id"]].run.token_count > 20)
    return {"bodies": bodies, "prompts": prompts, "running": running["id"]}


async def write(target):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"store": f"sqlite:///{folder}/store.db", "keys": ["ops=secret"], "response_ttl_days": 365_000}
        async with LocalGraph(scripted_model(step_ms=2), **settings) as graph:
            kept = await fill(graph)
        with closing(sqlite3.connect(f"{folder}/store.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(target)])  # It refuses to replace a file.
    target.with_suffix(".json").write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(write(Path(__file__).with_name(f"format-{FORMAT}.db")))
