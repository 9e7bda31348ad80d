"""A sample of every message, with every field set. Run this module to record them for a new version of the envelope."""

from pathlib import Path

from msgspec import NODEFAULT, msgpack, structs

from deployments.contracts import events, steps
from deployments.contracts.base import Strict, Tolerant
from deployments.contracts.calls import Detokenized, DetokenizeRequest, TokenizeRequest
from deployments.contracts.model import Location, ModelSpec
from deployments.contracts.prompt import Affinity, Prompt, Sequence, Tokenized
from deployments.contracts.request import (
    Constraints,
    Conversation,
    Decoding,
    Format,
    Message,
    Output,
    Request,
    Sampling,
    Tool,
    ToolCall,
    Truncation,
)
from deployments.contracts.token_ids import pack_ids
from deployments.transport.envelope import VERSION, CalleeFrame, CallerFrame, CallFailure, encode, new_call

FOLDER = Path(__file__).with_name("recorded")

TOOL = Tool("get_tide", "High water.", {"type": "object"}, True, "tools[3]", "browser.open")
FORMAT = Format("regex", "[a-z]+", "response_format", "word")
CONVERSATION = Conversation(
    messages=[Message("assistant", "Ahoy 🌊", "pilot", "Hm.", [ToolCall("c1", "get_tide", "{}")], "c0")],
    tools=[TOOL],
    ending="open_turn",
    reasoning_effort="low",
    format=FORMAT,
    template_kwargs={"enable_thinking": False},
)
SHARED = {
    "decoding": Decoding(
        min_tokens=1,
        stop_token_ids=[2],
        ignore_eos=True,
        logit_bias={3: -4.5},
        allowed_token_ids=[5],
        logprobs=6,
        priority=-7,
        cache_salt="salt",
    ),
    "output": Output(stop=["\n"], include_stop=True, skip_special_tokens=False, echo=True),
    "constraints": Constraints(
        tool_choice="named", allowed_tools=["get_tide"], parallel_calls=False, format=FORMAT, reasoning_budget=8
    ),
}
REQUEST = Request(
    model="m",
    inputs=[CONVERSATION, "text", [1, 2]],
    n=2,
    max_tokens=9,
    seed=-1,
    sampling={"top_k": 3},
    add_special_tokens=True,
    truncation=Truncation(10, "right"),
    cache_key="thread",
    **SHARED,
)
IDS = pack_ids([0, 70_000, 2**31 - 1])
PROMPT = Prompt(
    model="m",
    sequences=[Sequence(choice=n, packed_prompt=IDS, max_tokens=9, seed=n, generated_ids=[4]) for n in range(2)],
    sampling=Sampling(
        temperature=0.5, top_p=0.9, top_k=3, min_p=0.1, presence_penalty=1, frequency_penalty=2, repetition_penalty=1.5
    ),
    tools=[TOOL],
    start="reasoning",
    past_calls=1,
    is_admitted=True,
    affinity=Affinity((1 << 32 | 5).to_bytes(8, "little"), 6, True),
    **SHARED,
)
SPEC = ModelSpec(
    name="m",
    source=Location("org/m", "abc"),
    tokenizer=Location("org/m"),
    family="qwen3",
    max_model_len=99,
    engine="vllm",
    application="model-m",
)
SCORE = steps.Score(-0.5, [(4, -0.5)])
LOGPROB = events.TokenLogprob(events.Candidate(4, b"\xf0", -0.5), [events.Candidate(5, b"a", None)], 2)
EVENTS = [
    events.Echo("text", [LOGPROB]),
    events.PartStart("tool_call", "c1", "get_tide"),
    events.PartDelta("{}"),
    events.PartEnd(),
    events.Finish("tool_calls", "\n", events.Usage(1, 2, 3, 4)),
]

BODIES = {
    "request": REQUEST,
    "request with defaults": Request(model="m", inputs=[Conversation(messages=[Message("user", "Hi")])]),
    "request with a huge integer": Request(model="m", inputs=["a"], sampling={"top_k": 10**30}),
    "tokenize": TokenizeRequest(CONVERSATION, True, True),
    "detokenize": DetokenizeRequest([1, 2], True),
    "prompt": PROMPT,
    "prompt with defaults": Prompt(model="m", sequences=[Sequence(choice=0, packed_prompt=IDS, max_tokens=1)]),
    "tokenized": Tokenized([1], ["a"]),
    "detokenized": Detokenized("a", [("a", False)]),
}
ITEMS = {
    "steps": (steps.GenerateItem, [steps.Accepted("r"), steps.Step(1, [4], "stop", 2, [SCORE], [SCORE])]),
    "events": (events.PostprocessItem, [steps.Accepted("r"), events.Batch(1, [4], EVENTS, [LOGPROB], 7)]),
}
TRACE = {"traceparent": "00-ab-cd-01"}
ENDED = [(0, None), (1, CallFailure(["ContextOverflow", "InvalidRequest", "BatonError"], "Too long.", "prompt"))]


def frames():
    made = {}
    for name, body in BODIES.items():
        sent = body.without_repeats() if isinstance(body, Prompt) else body
        made[name] = encode(CallerFrame([new_call("prepare", "m", sent, msgpack.encode(SPEC), TRACE)], [3]))
    return made | {name: encode(CalleeFrame([0, 1], items, ENDED, 5, True)) for name, (_, items) in ITEMS.items()}


def defaults():
    kinds = [kind for base in (Strict, Tolerant) for kind in base.__subclasses__()]
    fields = {f"{kind.__name__}.{field.name}": field.default for kind in kinds for field in structs.fields(kind)}
    return {name: default for name, default in fields.items() if default is not NODEFAULT}


if __name__ == "__main__":
    for title, content in (("version", frames()), ("defaults", defaults())):
        with (FOLDER / f"{title}-{VERSION}.msgpack").open("xb") as file:  # A recording is never replaced.
            file.write(msgpack.encode(content))
