"""Prompt ids beside the publishers' own."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from deployments.contracts.errors import SettingsError
from deployments.contracts.request import Conversation, Message
from deployments.model.tiktoken_chunks import split_for_tiktoken
from deployments.postprocess.detokenizer import Detokenizer
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from tests.support.models import KIMI, QWEN, load, reference, smol_folder, variant

TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "Marée <b>", "parameters": {"type": "object", "properties": {}}},
}
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"port":  "Brest"}'}}
CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"messages": [{"role": "user", "content": "a < b, e\u0301 我们 🌊\r\n\n\n1.  2024\t <"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": " One "},
            {"role": "user", "content": "Two"},
            {"role": "assistant", "content": "<think>\nhm\n</think>\n\nThree"},
            {"role": "system", "content": "Now in French."},
            {"role": "user", "content": ""},
        ]
    },
    {
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}],
        "continue_final_message": True,
    },
]
QWEN_CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"enable_thinking": False}},
    {
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "11:40"},
        ],
        "tools": [TOOL],
    },
]


def prompt_ids(model, chat):
    return Preprocessor(model).prepare(read_chat(chat).request("m")).sequences[0].prompt_ids


def reference_ids(tokenizer, chat):
    is_open = chat.get("continue_final_message", False)
    return tokenizer.apply_chat_template(
        chat["messages"],
        tools=chat.get("tools"),
        add_generation_prompt=not is_open,
        continue_final_message=is_open,
        return_dict=False,
        **chat.get("chat_template_kwargs", {}),
    )


def test_smollm2_prompts_equal_the_reference():
    # `AutoTokenizer` would rebuild this tokenizer from its class and lose the file's rule for digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smol_folder())
    for chat in CHATS:
        assert prompt_ids(load(), chat) == reference_ids(tokenizer, chat)


def test_qwen3_prompts_equal_the_reference():
    tokenizer = AutoTokenizer.from_pretrained(reference(QWEN))
    for chat in CHATS + QWEN_CHATS:
        assert prompt_ids(load(reference(QWEN)), chat) == reference_ids(tokenizer, chat)


def test_kimi_vectors():
    model = load(reference(KIMI))
    assert model.tokenizer.encode("我们去McDonald's吃午饭") == [41943, 40346, 43610, 1048, 162499]
    assert model.tokenizer.encode("I don't know") == [40, 4536, 1880]
    assert model.tokenizer.encode("<|reserved_token_163700|>") == [163700]
    assert prompt_ids(model, CHATS[0]) == [163587, 2482, 163601, 18699, 163586, 163588, 69702, 163601, 163606]


@pytest.mark.parametrize("character", [" ", "a"])
def test_kimi_cuts_a_long_run_as_its_publisher_does(character):
    encode = load(reference(KIMI)).tokenizer.encode
    run = character * 25_000
    assert encode(run * 2 + character * 7) == encode(run) * 2 + encode(character * 7)


@pytest.mark.parametrize(("character", "other"), [(" ", "a"), ("a", " ")])
@pytest.mark.parametrize("place", [0, 1, 12_499, 12_500, 12_501, 24_999])
def test_the_shortest_long_run_is_cut_wherever_it_begins(character, other, place):
    before = (f"{other}{character}" * place + other)[-place:] if place else ""
    run = character * 25_000
    assert list(split_for_tiktoken(before + run + other)) == [before + run + other]
    assert list(split_for_tiktoken(before + run + character + other)) == [before + run, character + other]


@pytest.mark.parametrize("name", [None, KIMI])
@given(text=st.text())
def test_decoding_token_by_token_gives_the_text_back(name, text):
    tokenizer = load(name and reference(name)).tokenizer
    decoder = Detokenizer(tokenizer)
    token_ids = tokenizer.encode(text)
    assert "".join(map(decoder.feed, token_ids)) + decoder.flush() == tokenizer.decode(token_ids)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A made-up vocabulary in Mistral's style: a BOS, `▁` for spaces, and bytes for the rest."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    config = {"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token + messages[0].content }}"}
    folder = variant(tmp_path_factory.mktemp("model"), tokenizer=None, special_tokens_map=None, tokenizer_config=config)
    backend.save(str(folder / "tokenizer.json"))
    return load(folder)


@pytest.mark.parametrize(
    ("item", "add_special_tokens", "expected"),
    [
        ("a", True, [1, 6]),
        ("a", False, [6]),
        ("<s>a", True, [1, 4]),
        (Conversation(messages=[Message("user", "a")]), False, [1, 4]),
        (Conversation(messages=[Message("user", "a")]), True, [1, 4]),
        (Conversation(messages=[Message("user", "a<s>")]), True, [1, 4, *(7 + byte for byte in b"<s>")]),
    ],
)
def test_there_is_never_a_second_bos(sentencepiece, item, add_special_tokens, expected):
    assert Preprocessor(sentencepiece).tokenize(item, add_special_tokens, False).token_ids == expected


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(sentencepiece):
    decoder = Detokenizer(sentencepiece.tokenizer, sentencepiece.tokenizer.special_ids)
    assert [decoder.feed(token) for token in sentencepiece.tokenizer.encode("a é</s>")] == [" a", " ", "", "é", ""]


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(SettingsError, match="has no tokenizer"):
        load(tmp_path)
