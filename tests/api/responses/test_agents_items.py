"""What Codex and other agents put into a thread, and the tool types that they run themselves."""

import json

import pytest

from tests.support.local import LocalGraph
from tests.support.models import load, write_script
from tests.support.responses import check_stream
from tests.support.scripted import PORT, TEMPLATE, call

CHANGE = {"type": "update_file", "path": "a.txt", "diff": "@@\n-ebb\n+flood\n"}
SCRIPT = {
    "hello": "<think>A greeting.</think>Ahoy.",
    "Use apply_patch.": call("apply_patch", **CHANGE),
    "Use shell.": call("shell", commands=["ls"], timeout_ms=5),
    "Use local_shell.": call("local_shell", command=["ls", "-l"]),
    "Use tool_search.": call("tool_search", query="tides"),
    "Botch it.": call("shell", command="ls"),
    "Write that summary now": "<think>Sum up.</think>The tables are merged.",
    "Go on from there.": "Onward.",
}
TIDE = {"type": "function", "name": "get_tide", "parameters": PORT}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Merge the tables."},
    {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "06:10 " * 200},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lines = [{"when": when, "output": output} for when, output in SCRIPT.items()]
    script = write_script(tmp_path_factory.mktemp("script") / "script.jsonl", lines)
    return load(
        family="qwen3",
        chat_template=TEMPLATE,
        engine_args={"script": script, "max_model_len": 4096, "max_cached_tokens": 65536},
    )


@pytest.fixture
async def graph(model, sqlite):
    async with LocalGraph(model, store=sqlite) as graph:
        yield graph


def user(text):
    return {"role": "user", "content": text}


def offered(graph):
    return [tool.name for tool in graph.prompts[-1].tools]


@pytest.mark.parametrize(
    ("tool", "fields", "result", "read"),
    [
        ({"type": "apply_patch"}, {"operation": CHANGE}, {"status": "failed", "output": "No a.txt"}, "Error: No a.txt"),
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"action": {"commands": ["ls"], "timeout_ms": 5}},
            {"output": [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
            "a.txt\nExit code: 0",
        ),
        (
            {"type": "local_shell"},
            {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
            {"output": "a"},
            "a",
        ),
        (
            {"type": "tool_search", "execution": "client"},
            {"arguments": {"query": "tides"}, "execution": "client"},
            {"type": "tool_search_output", "tools": [TIDE]},
            "These tools can now be called: get_tide.",
        ),
    ],
)
async def test_a_tool_that_the_client_runs_has_items_of_its_own(graph, tool, fields, result, read):
    kind = tool["type"]
    response = check_stream(await graph.respond(f"Use {kind}.", tools=[tool], tool_choice="required", stream=True))
    [item] = response["output"]
    assert item == item | {"type": f"{kind}_call", "status": "completed"} | fields
    answer = {"type": f"{kind}_call_output", "id" if kind == "local_shell" else "call_id": item["call_id"]} | result
    await graph.respond([answer, user("hello")], tools=[tool], previous_response_id=response["id"])
    written = SCRIPT[f"Use {kind}."].replace(">\n", ">").replace("\n<", "<")
    assert f"{written}<|im_end|>\n<|im_start|>tool {kind}\n{read}<|im_end|>" in graph.last_prompt()
    assert offered(graph) == [kind, *["get_tide"] * (kind == "tool_search")]


async def test_a_call_that_does_not_fit_its_type_is_not_lost(graph):
    [item] = check_stream(await graph.respond("Botch it.", tools=[{"type": "shell"}], stream=True))["output"]
    assert (item["type"], item["name"], json.loads(item["arguments"])) == ("function_call", "shell", {"command": "ls"})


async def test_items_change_the_tools_and_the_format_from_then_on(graph):
    def update(**fields):
        return {"type": "configuration_update", **fields}

    chart = {"type": "namespace", "name": "chart", "tools": [{"type": "custom", "name": "draw"}]}
    first = await graph.respond([{"type": "additional_tools", "role": "developer", "tools": [chart]}, user("hello")])
    steps = [
        (update(reasoning={"effort": "low"}), ["get_tide", "chart__draw"]),
        (update(tools={"remove": [{"type": "namespace", "name": "chart"}]}), ["get_tide"]),
        (
            update(tools={"replace": [{"reference": {"type": "custom", "namespace": "chart", "name": "draw"}}]}),
            ["chart__draw"],
        ),
        (update(text={"format": {"type": "json_schema", "name": "port", "schema": PORT}}), ["chart__draw"]),
    ]
    for item, names in steps:
        first = await graph.respond([item, user("hello")], tools=[TIDE], previous_response_id=first["id"])
        assert (offered(graph), first["reasoning"]["effort"]) == (names, "low")
    assert graph.prompts[-1].constraints.format.value == PORT
    mcp = {"type": "mcp", "server_label": "a", "authorization": "secret"}
    refusal = await graph.respond([update(tools={"add": [{"definition": mcp}]}), user("hello")], status=400)
    assert refusal["error"]["param"] == "input[0].tools"


@pytest.mark.parametrize(
    ("item", "read"),
    [
        ({"type": "agent_message", "author": "/root", "content": [{"encrypted_content": "Count."}]}, "/root:\nCount."),
        ({"type": "function_call_output", "name": "fired", "namespace": "app", "output": "Now."}, "app__fired:\nNow."),
        ({"type": "function_call_output", "call_id": "gone", "output": "06:10"}, "tool\n06:10"),
        ({"type": "compaction", "encrypted_content": "gAAAA"}, "Another server summed them up"),
        ({"type": "image_generation_call", "result": "iVBOR", "revised_prompt": "A buoy"}, '"[A file was left out'),
    ],
)
async def test_any_item_of_a_thread_is_read(graph, item, read):
    response = await graph.respond([user("Begin."), item, user("hello")])
    assert read in graph.last_prompt()
    assert len((await graph.get(f"/v1/responses/{response['id']}/input_items"))["data"]) == 3


async def test_a_forced_hosted_tool_that_is_not_served_is_said_to_be_unavailable(graph):
    for choice in ({"type": "web_search_preview"}, "required"):
        await graph.respond(tools=[{"type": "web_search"}], tool_choice=choice)
        assert "The tool web_search is not available" in graph.last_prompt()


async def test_a_summary_repeats_the_reasoning(graph):
    events = await graph.respond(reasoning={"summary": "auto"}, stream=True)
    reasoning = check_stream(events)["output"][0]
    deltas = [event["delta"] for event in events if event["type"] == "response.reasoning_summary_text.delta"]
    assert "".join(deltas) == reasoning["summary"][0]["text"] == reasoning["content"][0]["text"] == "A greeting."
    assert (await graph.respond())["output"][0]["summary"] == []


@pytest.mark.parametrize("warming", [{"prompt_cache_options": {"prewarm": True}}, {"generate": False}])
async def test_a_warm_up_has_no_output_and_fills_the_cache(graph, warming):
    warmed = check_stream(await graph.respond(HISTORY, stream=True, **warming))
    assert (warmed["status"], warmed["output"], warmed["usage"]["output_tokens"]) == ("completed", [], 0)
    usage = (await graph.respond(previous_response_id=warmed["id"]))["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > 0.9 * usage["input_tokens"]
    await graph.respond(background=True, status=400, **warming)


def check_compacted(prompt):
    assert "Be brief." in prompt
    assert "The tables are merged." in prompt
    assert "06:10" not in prompt


@pytest.mark.parametrize("keys", [["a-key-of-sixteen-characters"], []])
async def test_compact_gives_a_sealed_summary_that_stands_for_the_history(model, keys):
    graph = LocalGraph(model, sealing_keys=keys)
    await graph.respond(HISTORY, tools=[TIDE], max_output_tokens=1)
    compacted = await graph.post("/v1/responses/compact", input=HISTORY, tools=[TIDE])
    assert [item["type"] for item in compacted["output"]] == ["message", "compaction"]
    assert "merged" not in json.dumps(compacted)
    assert compacted["usage"]["input_tokens_details"]["cached_tokens"] > 0.85 * compacted["usage"]["input_tokens"]
    await graph.respond([*compacted["output"], user("hello")])
    check_compacted(graph.last_prompt())
    changed = compacted["output"][1] | {"encrypted_content": compacted["output"][1]["encrypted_content"][:10] + "__"}
    assert "was changed" in (await graph.respond([changed], status=400))["error"]["message"]


async def test_a_history_beyond_the_window_can_still_be_compacted(graph):
    compacted = await graph.openai().responses.compact(model="m", input=HISTORY[1:] * 5 + [user("And now?")])
    await graph.respond([item.to_dict() for item in compacted.output])
    assert "The user's latest message:\nAnd now?" in graph.last_prompt()


@pytest.mark.parametrize("background", [False, True])
async def test_context_management_compacts_at_its_threshold(graph, background):
    managed = {"context_management": [{"type": "compaction", "compact_threshold": 1000}]}
    response = check_stream(await graph.respond(HISTORY, stream=True, background=background, **managed))
    assert [item["type"] for item in response["output"]] == ["compaction", "message"]
    check_compacted(prompt := graph.last_prompt())
    for way in ({"previous_response_id": response["id"]}, {"input": [*HISTORY, *response["output"], user("hello")]}):
        assert [item["type"] for item in (await graph.respond(**way | managed))["output"]] == ["reasoning", "message"]
        assert graph.last_prompt().startswith(prompt + "Onward.")


async def test_a_trigger_gives_only_a_compaction_and_the_messages_that_the_client_keeps_stay(graph):
    [item] = check_stream(await graph.respond([*HISTORY, {"type": "compaction_trigger"}], stream=True))["output"]
    await graph.respond([*HISTORY[:2], item])
    check_compacted(graph.last_prompt())
    assert "Merge the tables." in graph.last_prompt()
