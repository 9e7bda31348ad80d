"""Models that are published without a template, and seeded conversations for them."""

import base64
import json
import random

from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.families import FAMILIES
from deployments.model.tekken import TEKKEN_FILE
from tests.support.published import with_tokens

FIRST_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
FIRST_TOKENS += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
FIRST_TOKENS += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"]
LATER_TOKENS = ["[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"]
EFFORTS = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}


def deepseek_in(folder, model_type):
    """With SmolLM2's vocabulary, and DeepSeek's markers added."""
    family = FAMILIES["deepseek_v32"]
    with_tokens(folder, family.markers + family.inner_tokens, family.end_tokens)
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"chat_template": None}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def small_tekken():
    """100 special tokens, then the bytes, then `ab`. The last token, `abc`, is beyond the model's vocabulary."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"ab", b"abc"]
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 357, "default_num_special_tokens": 100, "version": "v3"}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
    return {"config": config, "vocab": vocab}


def tekken_in(folder, version, base=None, **changes):
    """Write a `tekken.json` of version 3 as one of `version`."""
    tekken = base or small_tekken()
    tekken = tekken | {"config": tekken["config"] | {"version": f"v{version}"}}
    if version > 7:
        spellings = FIRST_TOKENS + (LATER_TOKENS if version >= 13 else [])
        tekken["special_tokens"] = [{"rank": i, "token_str": s, "is_control": True} for i, s in enumerate(spellings)]
    if version >= 15:
        tekken["model_settings_builder"] = {"reasoning_effort": EFFORTS}
    (folder / TEKKEN_FILE).write_text(json.dumps(tekken | changes))
    return folder


_TEXTS = ["Tide?", "Tromsø, 大连 🌊", ' a "quoted" \\ line\n\n', "ends in spaces  ", "{{ x }} {y} <b> & [1", "12 m/s"]
_VALUES = [*_TEXTS, "", 3, -1.5, True, None, [], ["é", 1], {"items": {"b": None, "a": "<"}}]
_RESULTS = [*_TEXTS, "", "42", "-1.5", "true", '"text"', '{"height": 4.2, "at": "é"}', "[1, 2]"]
_TOOLS = [
    Tool("tide", 'The "tide" at a port, in 米.', {"type": "object", "properties": {"port": {"type": "string"}}}),
    Tool("get-time", "", {}),
]


def seeded_conversation(seed, later_system=False, text_with_calls=True, reasoning=True):
    """A conversation that ends with a user's message or with results."""
    chance = random.Random(seed)

    def text():
        return chance.choice(_TEXTS)

    def thought():
        return text() if reasoning and chance.random() < 0.7 else None

    def call():
        keys = chance.sample(["port", "items", "días"], chance.randrange(4))
        arguments = json.dumps({key: chance.choice(_VALUES) for key in keys}, separators=(",", ":"))
        return ToolCall(f"{chance.randrange(10**9):09}", chance.choice(_TOOLS).name, arguments)

    messages = [Message("system", text())] if (has_system := chance.random() < 0.6) else []
    for turns_left in reversed(range(chance.randint(1, 4))):
        messages += [Message("user", text()) for _ in range(chance.choice([1, 1, 1, 2]))]
        if later_system and has_system and chance.random() < 0.3:
            messages.append(Message("system", text()))
        for _ in range(rounds := chance.randrange(3)):
            calls = [call() for _ in range(chance.randint(1, 3))]
            content = text() if text_with_calls and chance.random() < 0.5 else ""
            messages.append(Message("assistant", content, reasoning=thought(), tool_calls=calls))
            messages += [Message("tool", chance.choice(_RESULTS), tool_call_id=one.id) for one in calls]
        if turns_left and (not rounds or chance.random() < 0.8):
            messages.append(Message("assistant", text(), reasoning=thought()))
    if messages[-1].role == "system":
        messages.append(Message("user", text()))
    return Conversation(messages=messages, tools=_TOOLS[: chance.randrange(3)])
