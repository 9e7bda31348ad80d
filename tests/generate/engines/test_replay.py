import json

import pytest

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.generate.engines import start_engine
from deployments.generate.grammar.formats import either, text
from deployments.generate.grammar.probe import probe
from tests.support.jobs import job, steps_of, tokens_of
from tests.support.local import LocalGraph
from tests.support.models import load, write_script
from tests.support.scripted import scripted_model

LINES = [
    {"when": "ebb", "output": "low<|im_start|>water"},
    {"when": "flood", "token_ids": [100, 101]},
    {"when": "flood tide", "token_ids": [102]},
]


@pytest.fixture
def engine(tmp_path):
    return start_engine(load(engine_args={"script": write_script(tmp_path / "script", LINES)}))


async def test_the_line_that_matches_latest_is_played_with_an_end_token(engine):
    encode = load().tokenizer.encode
    assert await tokens_of(engine, job("flood, ebb", stop=[2])) == [*encode("low"), 1, *encode("water"), 2]
    assert await tokens_of(engine, job("ebb, flood", stop=[2])) == [100, 101, 2]
    assert await tokens_of(engine, job("ebb, flood tide", stop=[2])) == [102, 2]
    assert await tokens_of(engine, job("flood", stop=[2], generated=[100])) == [101, 2]


async def test_a_line_is_found_however_far_back_it_is(engine):
    flood = load().tokenizer.encode("flood tide")
    for distance in (*range(250, 260), 5000):
        assert await tokens_of(engine, job([5] * 300 + flood + [5] * distance, stop=[2])) == [102, 2]


async def test_words_depend_only_on_their_position(engine):
    words = await tokens_of(engine, job([5], 8, stop=[2]))
    assert await tokens_of(engine, job([6, 7, 8], 6, stop=[2])) == words[2:]


async def test_the_prefix_cache_is_bounded_and_drops_the_oldest_end_first():
    engine = start_engine(load(engine_args={"max_cached_tokens": 320}))

    async def cached(prompt, **settings):
        return (await steps_of(engine, job(prompt, 1, **settings)))[-1].cached_tokens

    ebb, flood = [5] * 200, [6] * 200
    assert [await cached(ebb), await cached(ebb), await cached(ebb[:192]), await cached(ebb[:70] + flood[:9])] == [
        0,
        192,
        160,
        64,
    ]
    assert [await cached(flood), await cached(ebb)] == [0, 128]
    assert await cached(ebb, cache_salt="mine") == 0


async def test_the_prefix_cache_holds_the_reply_and_is_off_by_default():
    for arguments, count in [({"max_cached_tokens": 320}, 96), ({}, 0)]:
        engine = start_engine(load(engine_args=arguments))
        reply = await tokens_of(engine, job([5] * 50, 50))
        assert (await steps_of(engine, job([5] * 50 + reply, 1)))[-1].cached_tokens == count


async def test_a_script_saved_on_windows(tmp_path):
    script = tmp_path / "script"
    script.write_bytes(b'\xef\xbb\xbf{"when": "a", "token_ids": [9]}\r\n\r\n')
    assert await tokens_of(start_engine(load(engine_args={"script": str(script)})), job("a", stop=[2])) == [9, 2]


@pytest.mark.parametrize("line", ['{"when": "a"}', '{"output": "a"}', "{", '{"when": "a", "token_ids": [-1]}'])
def test_a_wrong_line_is_named(tmp_path, line):
    script = tmp_path / "script"
    script.write_text('{"when": "a", "output": ""}\n' + line)
    with pytest.raises(SettingsError, match="Line 2 "):
        load(engine_args={"script": str(script)})


async def test_a_faulty_grammar_is_refused_and_a_sound_one_changes_nothing(engine):
    def grammar(*words):
        return json.dumps({"type": "structural_tag", "format": either(*map(text, words))})

    with pytest.raises(InvalidRequest, match="grammar cannot be compiled"):
        await tokens_of(engine, job("flood", stop=[2], grammar=grammar()))
    assert await tokens_of(engine, job("flood", stop=[2], grammar=grammar("ebb"))) == [100, 101, 2]


async def test_only_a_request_that_needs_a_grammar_uses_the_probe():
    graph = LocalGraph(scripted_model())
    probe.stop()
    await graph.chat()
    assert probe.children[0]._process is None
    refusal = await graph.chat(structured_outputs={"regex": "(tide"}, status=400)
    assert "cannot be compiled" in refusal["error"]["message"]
