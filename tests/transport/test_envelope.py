"""What a replica makes of the messages of earlier and later releases."""

import sys

import pytest
from msgspec import Raw, msgpack

from deployments.contracts.errors import Unavailable
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem, Step
from deployments.contracts.token_ids import unpack_ids
from deployments.transport.envelope import VERSION, CalleeFrame, CallerFrame, pack, unpack
from tests.support.local import LocalGraph
from tests.support.models import load
from tests.support.scripted import scripted_model
from tests.transport import samples


def recorded(version):
    return msgpack.decode((samples.FOLDER / f"version-{version}.msgpack").read_bytes())


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_recorded_messages_of_each_version_keep_their_meaning(version):
    for name, data in recorded(version).items():
        if name in samples.ITEMS:
            kind, items = samples.ITEMS[name]
            assert msgpack.decode(data, type=CalleeFrame[kind]) == CalleeFrame([0, 1], items, samples.ENDED, 5, True)
            continue
        frame = msgpack.decode(data, type=CallerFrame)
        [call] = frame.calls
        assert (call.version, call.method, call.model, call.trace) == (version, "prepare", "m", samples.TRACE)
        assert (frame.cancelled, msgpack.decode(call.external_spec, type=ModelSpec)) == ([3], samples.SPEC)
        assert unpack(call.body, type(samples.BODIES[name])) == samples.BODIES[name], name


def test_a_call_that_uses_no_new_field_is_sent_as_it_was_recorded():
    """Otherwise a replica of the release that made the recording would refuse it."""
    for name, data in recorded(VERSION).items():
        if name in samples.BODIES:
            then, now = (msgpack.decode(frame)["calls"][0]["body"] for frame in (data, samples.frames()[name]))
            assert now == then, name


def test_no_default_has_changed():
    """A default is not sent, so two releases would disagree on it without noticing."""
    defaults = msgpack.decode((samples.FOLDER / f"defaults-{VERSION}.msgpack").read_bytes())
    assert samples.defaults().items() >= defaults.items()


def from_a_later_release(*path):
    data = place = msgpack.decode(pack(samples.PROMPT))
    for key in path:
        place = place[key]
    place["novelty"] = 1
    return Raw(msgpack.encode(data))


@pytest.mark.parametrize("path", [(), ("decoding",), ("sampling",), ("sequences", 1), ("constraints", "format")])
def test_an_unknown_field_that_could_change_the_reply_is_refused_by_name(path):
    with pytest.raises(Unavailable, match=r"different releases.*unknown field `novelty`"):
        unpack(from_a_later_release(*path), Prompt)


def test_other_unknown_fields_are_ignored():
    assert unpack(from_a_later_release("affinity"), Prompt) == samples.PROMPT
    call = {"version": 1, "method": "reply", "model": "m", "body": {}, "novelty": 1}
    assert len(msgpack.decode(msgpack.encode({"calls": [call], "novelty": 1}), type=CallerFrame).calls) == 1
    frame = [[0], [[1, 0, [4], None, 0, None, None, 0, "novelty"]], [], 0, False, False, None, "novelty"]
    assert msgpack.decode(msgpack.encode(frame), type=CalleeFrame[GenerateItem]).items == [Step(0, [4])]


async def test_a_prompts_ids_travel_once_for_all_its_choices_and_are_counted_once():
    graph = LocalGraph(load())
    reply = await graph.complete([list(range(2000)), [7, 8]], n=20, max_tokens=1)
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (40, 2002)
    for stage in ("Postprocess", "Generate"):
        [call] = graph.stages[stage].calls
        assert 8000 < len(call.body) < 12_000


async def test_no_stage_after_preprocess_unpacks_the_ids(monkeypatch):
    graph, callers = LocalGraph(scripted_model()), set()

    def spied(packed):
        callers.add(sys._getframe(2).f_globals["__name__"].split(".")[1])
        return unpack_ids(packed)

    monkeypatch.setattr("deployments.contracts.prompt.unpack_ids", spied)
    await graph.chat(max_tokens=3, stream=True)
    await graph.message(max_tokens=3)
    await graph.respond(max_output_tokens=16, store=False)
    assert callers <= {"preprocess"}
    await graph.complete(max_tokens=1, echo=True)
    assert "postprocess" in callers


async def test_an_integer_beyond_64_bits_reaches_the_prompt():
    graph = LocalGraph(load())
    schema = {"type": "object", "properties": {"n": {"type": "integer", "default": 10**30}}}
    await graph.chat(max_tokens=1, tools=[{"function": {"name": "f", "parameters": schema}}])
    assert str(10**30) in graph.last_prompt()
    assert graph.prompts[-1].tools[0].parameters == schema
