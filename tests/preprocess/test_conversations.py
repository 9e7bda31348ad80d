"""A turn that builds on the conversation's last one gets exactly the prompt of a cold rendering."""

import dataclasses
import json
import random
import tracemalloc

import msgspec
import pytest
from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Conversation, Message, Request, Tool, ToolCall
from deployments.model import tiktoken_chunks
from deployments.preprocess import conversations, loop_resume, prompt_encoder
from deployments.preprocess.history import next_call_index
from deployments.preprocess.preprocessor import Preprocessor
from deployments.routing.block_hashes import hash_blocks, hash_text
from deployments.runtime.memory import DEFAULT_CACHE_MIB, STATS, limit_caches
from tests.support.models import KIMI, QWEN, REFERENCE_MODELS, gpt_oss_in, has_reference, load, reference

TOOLS = [
    Tool(name, "Does it.", {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}})
    for name in ("read", "write", "search")
]
WORDS = ["tide", " wall", " →", "潮水", "\n", " ", "<", "<think>", "</think>", "<tool_response>", "😀", '"', "{}"]


class Agent:
    """Mostly it calls tools. Now and then it does one of the other things that clients do to a history."""

    def __init__(self, chance, markers):
        self.chance, self.words, self.past = chance, WORDS * 4 + markers, []
        self.conversation = Conversation(messages=[Message("system", self.text()), self.user()], tools=TOOLS[:2])

    def text(self):
        return "".join(self.chance.choices(self.words, k=self.chance.randint(1, 12)))

    def user(self):
        return Message("user", self.text())

    def round(self):
        chance = self.chance
        ids = [chance.choice(["same", f"c{chance.getrandbits(30)}"]) for _ in range(chance.choice([1, 1, 2, 3]))]
        calls = [ToolCall(i, chance.choice(TOOLS).name, json.dumps({"path": self.text()})) for i in ids]
        reply = Message("assistant", chance.choice(["", self.text()]), None, chance.choice([None, self.text()]), calls)
        return [
            reply,
            *(Message("tool", self.text(), c.name, tool_call_id=c.id) for c in chance.sample(calls, len(ids))),
        ]

    def step(self):
        chance, now = self.chance, self.conversation
        messages, at = now.messages, chance.randrange(len(now.messages))
        self.past.append(now)
        odd = [
            {"messages": [*messages, Message("assistant", self.text(), reasoning=self.text()), self.user()]},
            {"messages": [*messages, Message("assistant", self.text()), self.user(), *self.round()]},
            {"messages": [*messages[:at], replace(messages[at], content=self.text()), *messages[at + 1 :]]},
            {"messages": [*messages[:-1], replace(messages[-1], content=self.text())]},
            {"messages": chance.choice(self.past).messages + self.round()},
            {"messages": [messages[0], self.user(), *messages[max(at, 1) :]]},
            {"messages": [*messages, *self.round()[:-1], self.user()]},
            {"messages": [*messages, *self.round(), Message("tool", "late", tool_call_id="same")]},
            {"messages": [*messages, Message("assistant", "Wait."), Message("tool", "late", tool_call_id="same")]},
            {"messages": [*messages, Message("assistant", ""), *self.round()]},
            {"messages": [*messages, Message("assistant", self.text()), *self.round()]},
            {"messages": [*messages, Message("system", self.text()), *self.round()]},
            {"messages": [*messages, self.user()]},
            {"tools": chance.sample(TOOLS, chance.randint(0, 3))},
            {"reasoning_effort": chance.choice([None, "none", "high"])},
            {"ending": chance.choice(["new_turn", "closed", "open_turn"])},
            {},
        ]
        usual = {"messages": messages + self.round(), "ending": "new_turn"}
        self.conversation = replace(now, **chance.choice(odd) if chance.random() < 0.5 else usual)
        return self.conversation


def as_received(conversation):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(Request(model="m", inputs=[conversation])), type=Request)


def outcome(work):
    try:
        return work()
    except InvalidRequest as error:
        return str(error)


def check_turns(model, seeds, turns):
    """Returns how many turns found their conversation."""
    preprocessor, hits = Preprocessor(model), STATS["conversations"].hits
    markers = sorted(model.tokenizer.added, key=model.tokenizer.added.get)

    def warm():
        prompt = preprocessor.prepare(as_received(conversation))
        return prompt.sequences[0].prompt_ids, prompt.start, prompt.past_calls, prompt.affinity.block_hashes

    def cold():
        token_ids, start = preprocessor._chat.encode(conversation)
        return (
            token_ids.tolist(),
            start,
            next_call_index(conversation.messages),
            hash_blocks(token_ids, hash_text("m", None)),
        )

    for seed in seeds:
        agent = Agent(random.Random(seed), markers[:3] + markers[-3:])
        for turn in range(turns):
            conversation = agent.step()
            assert outcome(warm) == outcome(cold), (seed, turn)
    return STATS["conversations"].hits - hits


@pytest.fixture
def small_is_long(monkeypatch):
    """Scales the thresholds down, so that short histories meet every case of long ones."""
    monkeypatch.setattr(conversations, "MIN_MESSAGES", 0)
    monkeypatch.setattr(prompt_encoder, "_RESTART_SPACING", 40)
    monkeypatch.setattr(loop_resume, "_CHECKPOINTS", 6)
    monkeypatch.setattr(tiktoken_chunks, "_MAX_CHUNK", 700)


@pytest.mark.usefixtures("small_is_long")
def test_every_turn_equals_a_cold_rendering(published):
    name, model = published
    assert check_turns(model, [f"{name} {number}" for number in range(3)], 14) > 10


@pytest.mark.usefixtures("small_is_long")
def test_so_it_does_with_templates_that_no_family_was_written_for():
    if not has_reference(folder := REFERENCE_MODELS.parent / "new-models" / "templates"):
        pytest.skip("needs publishers' templates")
    models = [dataclasses.replace(load(), templates={"default": file.read_text()}) for file in sorted(folder.iterdir())]
    assert sum(check_turns(model, [number], 14) for number, model in enumerate(models)) > 5 * len(models)


def long_history(turns, text=lambda turn: f"line {turn} of a file\n" * 100):
    messages = [Message("system", "Be brief."), Message("user", "Fix it.")]
    for turn in range(turns):
        call = ToolCall(f"call{turn}", "read", '{"path": "a"}')
        messages += [
            Message("assistant", "", reasoning="Hm.", tool_calls=[call]),
            Message("tool", text(turn), tool_call_id=call.id),
        ]
    return Conversation(messages=messages, tools=TOOLS)


def test_runs_that_the_tokenizer_cuts_are_cut_in_the_same_places():
    preprocessor = Preprocessor(load(reference(KIMI)))
    sizes = [9000, 100, 13_000, 26_000, 7000]
    for turns in range(8, 20):
        # Only tool results have whitespace around them, so one run spans several messages of the others.
        messages = [Message(("user", "assistant")[n % 2], "潮水" * (sizes[n % 5] // 2)) for n in range(turns)]
        messages[4] = replace(messages[4], content="ebb and flow " * 300)
        conversation = Conversation(messages=messages)
        assert preprocessor.tokenize(conversation, False, False).token_ids == preprocessor._model.tokenizer.encode(
            preprocessor.render(conversation)
        )


@pytest.mark.parametrize("name", [KIMI, QWEN, "gpt-oss"])
def test_a_turn_renders_and_tokenizes_only_what_is_new(name, tmp_path, monkeypatch):
    preprocessor = Preprocessor(load(gpt_oss_in(tmp_path) if name == "gpt-oss" else reference(name)))
    preprocessor.tokenize(long_history(40), False, False)
    rendered, end_part = [], loop_resume.Rendering.end_part
    monkeypatch.setattr(loop_resume.Rendering, "end_part", lambda own: (rendered.extend(own._pending), end_part(own)))
    tokens = STATS["tokens"]
    before = tokens.hits + tokens.misses
    preprocessor.tokenize(long_history(41), False, False)
    assert "line 38" not in "".join(rendered)
    assert 0 < tokens.hits + tokens.misses - before < 25


@pytest.mark.parametrize("text", ["line of a file\n", "a → b, c and d\n", "潮水退去，小船等待。\n"])
def test_the_caches_count_the_memory_that_they_hold(text):
    preprocessor = Preprocessor(load(reference(KIMI)))
    preprocessor.prepare(as_received(long_history(1)))
    limit_caches(DEFAULT_CACHE_MIB)
    tracemalloc.start()
    for turns in range(28, 32):
        preprocessor.prepare(as_received(long_history(turns, lambda turn: f"{turn}{text * 100}")))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.85 < sum(stats.bytes for stats in STATS.values()) / held < 1.25
