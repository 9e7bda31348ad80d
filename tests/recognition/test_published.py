"""Every publisher's template, the parser and the grammar agree."""

import json

import pytest
from msgspec.structs import replace

from deployments.contracts.request import Constraints, Message, Tool, ToolCall
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.recognition import recognise
from tests.support.grammars import refusal
from tests.support.models import load
from tests.support.published import with_markers
from tests.support.round_trip import in_history, round_trip

PROPERTIES = {
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": "string"},
    "ports": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    Tool("plan-trip.v2", "Plans.", {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}),
    Tool("list_ports", "Lists.", {"type": "object", "properties": {}}),
]
ARGUMENTS = {"code": "007", "days": 2, "note": 'Say "ahoy"\n  in Tromsø 🌊 {', "ports": ["Cork", "Brest"]}
CALLS = [
    ToolCall("abc123XYZ", "plan-trip.v2", json.dumps(ARGUMENTS, ensure_ascii=False)),
    ToolCall("def456UVW", "list_ports", "{}"),
]
TURN = Message("assistant", "Let me look.", reasoning="Two steps.\n\nFirst the plan.", tool_calls=CALLS)

REPLAYS_REASONING = ("Qwen3-30B", "Qwen3.5", "K2-Thinking", "K2.5", "GLM", "gemma", "V3.2", "Ministral", "gpt-oss")
DROPS_TEXT_BESIDE_CALLS = ("Hermes", "Llama", "v0.3", "Nemo", "Small-3.2", "gemma")


def test_a_turn_survives_render_parse_and_render(published):
    name, model = published
    turn = TURN if model.calls.separator is not None else replace(TURN, tool_calls=CALLS[:1])
    if any(part in name for part in DROPS_TEXT_BESIDE_CALLS):
        turn = replace(turn, content="")
    trip = round_trip(model, turn, TOOLS)
    parsed = trip.parsed
    assert (trip.stops, parsed.finish_reason) == (True, "tool_calls")
    assert [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls] == [
        (call.name, json.loads(call.arguments)) for call in turn.tool_calls
    ]
    assert (parsed.content or "").strip() == turn.content
    assert parsed.reasoning == (turn.reasoning if any(part in name for part in REPLAYS_REASONING) else None)

    calls = parsed.tool_calls
    if model.calls.section and model.calls.ids == "nine_characters":
        # These templates write the id after the arguments, by when the client has been given another.
        calls = [replace(call, id=original.id) for call, original in zip(calls, CALLS, strict=True)]
    again = Message("assistant", parsed.content or "", reasoning=parsed.reasoning, tool_calls=calls)
    render = Preprocessor(model).render
    assert render(in_history(again, TOOLS)) == render(in_history(turn, TOOLS))
    assert refusal(model, trip.prompt, trip.token_ids) is None


@pytest.mark.parametrize(
    "constraints",
    [Constraints(tool_choice="required"), Constraints(tool_choice="named", allowed_tools=["plan-trip.v2"])],
    ids=["required", "named"],
)
def test_a_forced_call_may_be_written_as_the_template_writes_it(published, constraints):
    _, model = published
    trip = round_trip(model, replace(TURN, content="", tool_calls=CALLS[:1]), TOOLS)
    assert refusal(model, replace(trip.prompt, constraints=constraints), trip.token_ids) is None
    assert refusal(model, replace(trip.prompt, constraints=Constraints(tool_choice="none")), trip.token_ids) is not None


def test_the_template_alone_gives_a_family_that_passes(published, tmp_path):
    name, model = published
    assert (model.spec.recognised_by, model.spec.format_problem) == ("built_in", None)
    if model.library:
        folder = with_markers(tmp_path, "harmony", templates=model.templates)
        model = load(folder, family="plain")
    expected = "fallback" if "R1-Distill" in name else "chat_template"  # That template writes no calls.
    assert recognise(model, is_named=False, use_built_in=False).model.spec.recognised_by == expected
