"""A history and tools that are sent again are converted once."""

from deployments.runtime import memory
from serve_app.api.responses import items, tools
from tests.store.test_sharing import TOOLS, entries
from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model

PARTS = [{"type": "input_text", "text": text} for text in ("High", "water")]
MIXED = [
    {"role": "user", "content": PARTS},
    {"type": "reasoning", "summary": [{"text": "One."}, {"text": "Two."}]},
    {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+ 潮"},
    {"type": "custom_tool_call_output", "call_id": "a", "output": PARTS},
    {"type": "web_search_call", "action": {"query": "tide"}},
]


async def test_only_new_items_are_validated_and_the_prompt_is_the_same(graph, monkeypatch):
    await graph.respond(MIXED, max_output_tokens=1)
    short = graph.last_prompt().removesuffix("<|im_start|>assistant\n")
    assert short.count("High\nwater") == 2
    padding = {"user": "x" * 9000, "max_output_tokens": 1}  # Only a long body is cached.
    await graph.respond(MIXED, tools=TOOLS[:1], **padding)
    seen = []
    for module in (items, tools):
        monkeypatch.setattr(
            module,
            "validated",
            lambda *args, call=module.validated, **more: seen.append(args[1]) or call(*args, **more),
        )
    await graph.post("/v1/responses/input_tokens", input=MIXED + entries(1), tools=TOOLS[:1], **padding)
    assert seen == entries(1)
    await graph.respond(MIXED, **padding)
    assert graph.last_prompt().startswith(short)


async def test_a_bad_element_of_a_long_body_is_named(graph):
    for fields, param in (
        ({"tools": [*TOOLS, 7]}, "tools[10]"),
        ({"tools": [*TOOLS, {"type": "custom", "name": "tool_0"}]}, "tools[10]"),
        ({"tools": TOOLS, "input": [*entries(2), {"role": "pilot"}]}, "input[2].role"),
    ):
        assert (await graph.respond(**fields, status=400))["error"]["param"] == param


async def test_the_credentials_of_a_tool_server_are_not_cached():
    server = {"type": "mcp", "server_label": "harbour", "authorization": "hush-hush", "headers": {"x-key": "hush-hush"}}
    async with LocalGraph(scripted_model()) as graph:
        refusal = await graph.respond(tools=[*TOOLS, server], status=400)  # It is read, and no such server is set up.
    assert refusal["error"]["param"].startswith("tools[10]")
    cached = repr([value for (cache, _), value in memory._entries.items() if cache.stats is memory.STATS["tools"]])
    assert "tool_9" in cached
    assert "hush-hush" not in cached
