from deployments.contracts.request import Message, ToolCall
from deployments.families import FAMILIES
from deployments.preprocess.history import normalize_history, one_call_a_turn

CALLS = [ToolCall("call_a", "f", "{}"), ToolCall("abc123XYZ", "g", "{}")]
MESSAGES = [
    Message("user", "when"),
    Message("assistant", "so", tool_calls=CALLS),
    Message("tool", "second", tool_call_id="abc123XYZ"),
    Message("tool", "first", tool_call_id="call_a"),
    Message("user", "thanks"),
]


def test_without_ids_results_take_the_order_of_their_calls():
    adapted = normalize_history(MESSAGES, FAMILIES["hermes"].calls)
    assert [message.content for message in adapted] == ["when", "so", "first", "second", "thanks"]


def test_mistral_gets_ids_of_nine_characters():
    _, turn, first, second, _ = normalize_history(MESSAGES, FAMILIES["mistral"].calls)
    assert [call.id for call in turn.tool_calls] == [first.tool_call_id, "abc123XYZ"]
    assert (len(first.tool_call_id), first.tool_call_id.isalnum(), second.tool_call_id) == (9, True, "abc123XYZ")


def test_calls_that_share_an_id_are_answered_in_order():
    turn = Message("assistant", "", tool_calls=[ToolCall("", "f", "{}"), ToolCall("", "g", "{}")])
    results = normalize_history([turn, *[Message("tool", "", tool_call_id="")] * 2], FAMILIES["kimi_k2"].calls)[1:]
    assert [result.tool_call_id for result in results] == ["functions.f:0", "functions.g:1"]


def test_parallel_calls_can_become_turns():
    split = [(message.content, message.tool_calls) for message in one_call_a_turn(MESSAGES)]
    assert split == [("when", []), ("so", CALLS[:1]), ("first", []), ("", CALLS[1:]), ("second", []), ("thanks", [])]
