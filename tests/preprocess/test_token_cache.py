from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.preprocess import token_cache
from deployments.preprocess.token_cache import CachedEncoder
from tests.support.models import KIMI, QWEN, gpt_oss_in, load, reference, variant

ODD_TOKENS = [
    {"content": "<left>", "special": True, "normalized": False, "lstrip": True},
    {"content": "<right>", "special": True, "normalized": False, "rstrip": True},
    {"content": "[a]", "special": True, "normalized": False},
    {"content": "b[", "special": False, "normalized": False},
]


@pytest.fixture(autouse=True, scope="module")
def always():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_cache, "_MIN_CACHED_LENGTH", 0)
        yield


@pytest.fixture(scope="module", params=["odd", "gpt-oss", KIMI, QWEN])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "odd":
        added = dict(enumerate(ODD_TOKENS, start=load().tokenizer.size))
        return load(
            variant(folder, tokenizer_config={"added_tokens_decoder": added, "eos_token": "<|im_end|>"})
        ).tokenizer
    return load(gpt_oss_in(folder) if request.param == "gpt-oss" else reference(request.param)).tokenizer


encoder = cache(CachedEncoder)


@settings(max_examples=400)
@given(data=st.data())
def test_the_ids_are_the_tokenizers_own(tokenizer, data):
    markers = sorted(tokenizer.added, key=tokenizer.added.get)
    scraps = st.sampled_from([*markers[:4], *markers[-5:], *" \n1ab<|>\u0301", "  ", "é", "tide"]) | st.text(max_size=3)
    text = "".join(data.draw(st.lists(scraps, max_size=12)))
    for _ in range(2):
        assert encoder(tokenizer).encode(text).tolist() == tokenizer.encode(text)
        assert encoder(tokenizer).encode_literal(text).tolist() == tokenizer.encode_literal(text)


def test_a_long_text_is_cut_where_its_tokenizer_cuts_it():
    tokenizer = load(reference(KIMI)).tokenizer
    text = "<|im_end|>" + ("ab" * 9000 + "<|im_end|>") * 3 + " ebb and flow<|im_end|>" * 20_000
    assert CachedEncoder(tokenizer).encode(text).tolist() == tokenizer.encode(text)


def test_only_what_is_new_is_tokenized(monkeypatch):
    tokenizer, seen = load().tokenizer, []
    cached, encode = CachedEncoder(tokenizer), tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(text) or encode(text))
    turns = [f"<|im_start|>turn {number}" for number in range(10)]
    cached.encode("".join(turns[:9]))
    cached.encode("".join(turns[:10]))
    assert seen == turns[:10]
