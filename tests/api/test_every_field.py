"""A field is honoured or refused, never dropped. These tests hold Baton to the decisions in `decisions.yaml`."""

import pytest
from anthropic.types import message_create_params as anthropic_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params as completions_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params
from typing_extensions import get_type_hints

from serve_app.api.chat import reader as chat
from serve_app.api.completions import reader as completions
from serve_app.api.messages import reader as messages
from serve_app.api.responses import reader as responses
from tests.support.decisions import decided, example, objects_in, types_of, undecided
from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model

RESPONSES, MESSAGES = responses_params.ResponseCreateParamsStreaming, beta_params.MessageCreateParamsStreaming
HELLO = {"role": "user", "content": "hello"}


def examples(typed, field):
    objects = objects_in(get_type_hints(typed)[field])
    return {kind: example(each) | {"type": kind} for each in objects for kind in types_of(each)}


@pytest.mark.parametrize(
    ("api", "typed"),
    [
        ("chat", chat_params.CompletionCreateParamsStreaming),
        ("completions", completions_params.CompletionCreateParamsStreaming),
        ("responses", RESPONSES),
        ("messages", anthropic_params.MessageCreateParamsStreaming),
        ("messages", MESSAGES),
    ],
)
def test_every_field_and_type_of_the_sdks_is_decided(api, typed):
    assert sorted(undecided(api, typed)) == []


@pytest.mark.parametrize(
    ("api", "body", "unsupported"),
    [
        ("chat", chat.ChatBody, chat.UNSUPPORTED),
        ("completions", completions.CompletionsBody, completions.UNSUPPORTED),
        ("responses", responses.ResponsesBody, responses.UNSUPPORTED),
        ("messages", messages.MessagesBody, messages.UNSUPPORTED),
    ],
)
def test_the_readers_do_as_decided(api, body, unsupported):
    assert decided(api, "request", "honoured") - body.model_fields.keys() == set()
    assert decided(api, "request", "refused") - unsupported.keys() == set()
    assert decided(api, "request", "ignored") & {*body.model_fields, *unsupported} == set()


async def test_every_type_of_item_is_answered():
    graph, items = LocalGraph(scripted_model()), examples(RESPONSES, "input")
    for kind in sorted(items.keys() - {"item_reference", "mcp_approval_response"}):  # These name other items.
        item = {key: "a" if value == "{}" and key != "arguments" else value for key, value in items[kind].items()}
        await graph.respond([HELLO, item, HELLO], max_output_tokens=1)
        assert (f'"type": "{kind}"' in graph.last_prompt()) == (kind in decided("responses", "types", "as_text")), kind


async def test_every_type_of_block_is_answered():
    graph, [turn, *_] = LocalGraph(scripted_model()), objects_in(get_type_hints(MESSAGES)["messages"])
    for kind, block in examples(turn, "content").items():
        for role in ("user", "assistant") if kind != "tool_use" else ():  # A call needs its result.
            await graph.message([HELLO, {"role": role, "content": [block]}, HELLO], max_tokens=1)
            is_text = f'"type": "{kind}"' in graph.last_prompt()
            assert is_text or kind not in decided("messages", "types", "as_text"), kind


async def test_every_type_of_tool_is_offered_unless_it_is_known_to_be_left_out():
    graph = LocalGraph(scripted_model())
    for kind, tool in examples(MESSAGES, "tools").items():
        await graph.message(tools=[tool], max_tokens=1)
        assert bool(graph.prompts[-1].tools) != (kind in decided("messages", "types", "left_out")), kind
    served = {"mcp", "code_interpreter", "namespace"}  # `tests/tools` has the server's, and a namespace is no tool.
    for kind, tool in examples(RESPONSES, "tools").items():
        if kind not in served and not kind.startswith("web_search"):
            await graph.respond(tools=[tool | {"execution": "client"}], max_output_tokens=1)
            assert bool(graph.prompts[-1].tools) != (kind in decided("responses", "types", "left_out")), kind
