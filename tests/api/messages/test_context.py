"""Anthropic's own tool types, changes of the tools in mid-conversation, and context editing."""

import pytest

from serve_app.api.messages.context import CLEARED
from tests.api.responses.test_agents_items import graph, model, offered, user  # noqa: F401
from tests.support.scripted import PORT

# ruff: noqa: F811

TIDE = {"name": "get_tide", "input_schema": PORT}


def rounds(*names):
    turns = [user("Merge the tables.")]
    for index, name in enumerate(names):
        call = {"type": "tool_use", "id": f"c{index}", "name": name, "input": {"path": f"path{index}"}}
        turns.append({"role": "assistant", "content": [{"type": "thinking", "thinking": f"thought{index}"}, call]})
        turns.append(user([{"type": "tool_result", "tool_use_id": f"c{index}", "content": f"result{index} " * 50}]))
    return turns


async def test_the_tools_that_a_client_runs_get_their_schemas(graph):
    types = {"bash": "bash_20250124", "editor": "text_editor_20250728", "memory": "memory_20250818"}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    await graph.message(tools=[hosted, *({"type": kind, "name": name} for name, kind in types.items())])
    assert offered(graph) == list(types)
    assert all("command" in tool.parameters["properties"] for tool in graph.prompts[-1].tools)
    await graph.message(tools=[hosted], tool_choice={"type": "tool", "name": "web_search"})
    assert "The tool web_search is not available" in graph.last_prompt()


async def test_system_turns_add_and_remove_tools_and_can_expire(graph):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    tools = [TIDE, TIDE | {"name": "chart", "defer_loading": True}]
    turns = [user("Begin."), {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    for turn, names in [
        (change("tool_addition", type="tool_reference", name="chart"), ["get_tide", "chart"]),
        (change("tool_removal", type="tool_reference", name="get_tide"), ["chart"]),
        (change("tool_addition", type="tool_definition", definition=TIDE | {"name": "ring"}), ["chart", "ring"]),
    ]:
        await graph.message(turns := [*turns, turn], tools=tools, max_tokens=1)
        assert (offered(graph), "Hurry." in graph.last_prompt()) == (names, True)
    await graph.message([*turns, user("hello")], tools=tools)
    assert "Hurry." not in graph.last_prompt()


async def test_no_tokens_warm_the_cache(graph):
    messages = graph.anthropic().messages
    async with messages.stream(model="m", max_tokens=0, messages=rounds("read")) as stream:
        warmed = await stream.get_final_message()
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    usage = (await messages.create(model="m", max_tokens=1, messages=rounds("read"))).usage
    assert usage.cache_read_input_tokens > 4 * usage.input_tokens


@pytest.mark.parametrize(
    ("edit", "gone"),
    [
        ({}, []),
        ({"trigger": {"type": "tool_uses", "value": 3}}, ["result0"]),
        ({"trigger": {"type": "input_tokens", "value": 1}, "clear_at_least": {"value": 9999}}, []),
        (
            {"trigger": {"value": 1}, "keep": {"value": 1}, "exclude_tools": ["memory"], "clear_tool_inputs": ["ls"]},
            ["result0", "path2", "result2"],
        ),
    ],
)
async def test_old_results_are_cleared(graph, edit, gone):
    turns, managed = rounds("read", "memory", "ls", "read"), {"edits": [{"type": "clear_tool_uses_20250919"} | edit]}
    reply = await graph.message(turns, context_management=managed, max_tokens=1)
    prompt, applied = graph.last_prompt(), reply["context_management"]["applied_edits"]
    assert [text for n in range(4) for text in (f"path{n}", f"result{n}") if text not in prompt] == gone
    assert sum(each["cleared_tool_uses"] for each in applied) == prompt.count(CLEARED)
    whole = (await graph.post("/v1/messages/count_tokens", messages=turns))["input_tokens"]
    assert await graph.post("/v1/messages/count_tokens", messages=turns, context_management=managed) == {
        "input_tokens": whole - sum(each["cleared_input_tokens"] for each in applied),
        "context_management": {"original_input_tokens": whole},
    }


@pytest.mark.parametrize(("keep", "count"), [({}, 2), ({"keep": "all"}, 3), ({"keep": {"type": "all"}}, 3)])
async def test_the_thinking_of_earlier_turns_is_cleared(graph, keep, count):
    managed = {"edits": [{"type": "clear_thinking_20251015"} | keep]}
    await graph.message(rounds("read") + rounds("read", "ls"), context_management=managed, max_tokens=1)
    assert graph.last_prompt().count("<think>thought") == count


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"compaction": {"type": "summarize"}}, ["compaction"]),
        ({"edit": {"pause_after_compaction": True}}, ["compaction"]),
        ({"edit": {}}, ["compaction", "text"]),
    ],
)
async def test_a_compaction_block_stands_for_the_turns_before_it(graph, fields, kinds):
    if "edit" in fields:
        edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 100}} | fields["edit"]
        fields = {"context_management": {"edits": [edit]}}
    messages, asked = graph.anthropic().beta.messages, {"model": "m", "max_tokens": 2000, "system": "Be brief."}
    async with messages.stream(messages=rounds("read"), **asked | fields) as stream:
        streamed = await stream.get_final_message()
    reply = await messages.create(messages=rounds("read"), **asked | fields)
    for each in (streamed, reply):
        assert ([block.type for block in each.content], each.content[0].content) == (kinds, "The tables are merged.")
        assert each.stop_reason == ("end_turn" if "text" in kinds else "compaction")
        assert each.usage.iterations[0].type == "compaction"
    await messages.create(
        messages=[*rounds("read"), {"role": "assistant", "content": reply.content}, user("hello")], **asked
    )
    assert [text in graph.last_prompt() for text in ("Be brief.", "are merged.", "result0")] == [True, True, False]
