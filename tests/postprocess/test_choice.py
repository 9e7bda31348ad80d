import hashlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.contracts.events import Finish, PartDelta, PartEnd, PartStart, Usage
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.request import Decoding, Output, Tool
from deployments.contracts.steps import Score, Step
from deployments.contracts.token_ids import pack_ids
from deployments.postprocess.choice import Choice
from deployments.postprocess.stop_strings import StopStrings
from tests.support.models import load

END = 2


def ids(text):
    return load().tokenizer.encode(text)


def new_choice(generated=(), decoding=None, **output):
    sequence = Sequence(choice=0, packed_prompt=pack_ids([5, 6, 7]), max_tokens=999, generated_ids=list(generated))
    prompt = Prompt(model="m", sequences=[sequence], output=Output(**output), decoding=decoding or Decoding())
    return Choice(load(), prompt, sequence)


def run(token_ids, finish="length", size=1, **settings):
    choice, events = new_choice(**settings), []
    for start in range(0, len(token_ids), size):
        last = start + size >= len(token_ids)
        if choice.ending is None:
            events += choice.feed(Step(0, token_ids[start : start + size], finish if last else None)).events
    return events


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, PartDelta))


def test_a_part_starts_grows_and_ends():
    assert run([*ids("Hello there"), END], "stop") == [
        PartStart("text"),
        PartDelta("Hello"),
        PartDelta(" there"),
        PartEnd(),
        Finish("stop", None, Usage(3, 0, 3)),
    ]


def test_a_character_is_never_split():
    text = "潮 🌊 marée"
    assert len(ids("🌊")) > 1
    assert text_of(run(ids(text))) == text
    assert text_of(run(ids("a🌊")[:-1])) == "a\ufffd"


def test_special_tokens_are_skipped_by_id_and_not_by_spelling():
    token_ids = [*load().tokenizer.encode_literal("<|im_end|>"), 1, END]
    assert text_of(run(token_ids, "stop")) == "<|im_end|>"
    assert text_of(run(token_ids, "stop", skip_special_tokens=False)) == "<|im_end|><|im_start|>"


@pytest.mark.parametrize(("include_stop", "text"), [(False, "Hello"), (True, "Hello there")])
def test_the_requests_own_stop_token(include_stop, text):
    token_ids = ids("Hello there")
    events = run(token_ids, "stop", decoding=Decoding(stop_token_ids=token_ids[-1:]), include_stop=include_stop)
    assert (text_of(events), events[-1].stop) == (text, token_ids[-1])


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(("include_stop", "text"), [(False, "one t"), (True, "one two th")])
def test_a_stop_string_across_token_borders(size, include_stop, text):
    events = run(ids("one two three four"), size=size, stop=["wo th", "four"], include_stop=include_stop)
    assert (text_of(events), events[-1]) == (text, Finish("stop", "wo th", Usage(3, 0, 3)))


def test_held_text_is_released_at_the_end():
    assert text_of(run(ids("one two"), stop=["two three"])) == "one two"


def test_a_stop_string_waits_for_min_tokens():
    assert text_of(run(ids("a, b, c, d"), stop=[","], decoding=Decoding(min_tokens=3))) == "a, b"


@given(pieces=st.lists(st.text("ab", max_size=4)), stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1))
def test_stop_strings_do_not_depend_on_the_cuts(pieces, stops):
    text = "".join(pieces)
    ends = (text[:end] for end in range(len(text) + 1))
    upto = next((start for start in ends if start.endswith(tuple(stops))), None)
    expected = text if upto is None else upto[: -max(len(stop) for stop in stops if upto.endswith(stop))]
    matcher, released = StopStrings(stops, include_stop=False), ""
    for piece in pieces:
        if matcher.found is None:
            released += matcher.feed(piece)
    assert released + matcher.flush() == expected


def test_a_resumed_choice_gives_the_remaining_events():
    token_ids = ids("ebb 🌊 and flow, then STOP here")
    whole = run(token_ids, stop=["then STOP"])
    for cut in range(1, whole[-1].usage.output_tokens):
        before = run(token_ids[:cut], None, stop=["then STOP"])
        assert before + run(token_ids[cut:], generated=token_ids[:cut], stop=["then STOP"]) == whole


def test_logprobs_have_bytes_and_offsets():
    token_ids = ids("a🌊b")
    batch = new_choice().feed(Step(0, token_ids, "length", 2, [Score(-1.0, [(END, -0.5)])] * len(token_ids)))
    assert b"".join(entry.token.data for entry in batch.logprobs) == "a🌊b".encode()
    assert [entry.offset for entry in batch.logprobs] == [0, *[1] * (len(token_ids) - 2), 2]
    assert batch.logprobs[0].top[0].data == b"<|im_end|>"
    assert batch.events[-1].usage == Usage(3, 2, len(token_ids))


def test_a_call_id_is_hashed_from_the_tokens_as_64_bit_integers(models):
    """A reply that an earlier release began must keep its call ids when it is resumed."""
    model, history = models("hermes"), [0, 7, 49_151, 200_000, *range(13_000)]
    token_ids = model.tokenizer.encode('<tool_call>{"name": "f", "arguments": {}}</tool_call>' * 2)
    edited = [*history[:5000], 9, *history[5001:]]
    for prompt_ids in (history[:4], history[:4096], history[:8191], history, history, edited, history[:8192]):
        sequence = Sequence(choice=3, packed_prompt=pack_ids(prompt_ids), max_tokens=99)
        choice = Choice(model, Prompt(model="m", sequences=[], tools=[Tool("f", "", {})], start="content"), sequence)
        expected = []
        for count, token_id in enumerate(token_ids, start=1):
            choice.feed(Step(3, [token_id]))
            if len(choice.calls) > len(expected):
                so_far = [*prompt_ids, 3, *token_ids[:count]]
                salt = hashlib.sha256(struct.pack(f"<{len(so_far)}q", *so_far)).digest()
                expected.append("call_" + hashlib.sha256(b"%d:%s" % (len(expected), salt)).hexdigest()[:24])
        assert [call.id for call in choice.calls] == expected
        assert len(expected) == 2
