import pytest

from deployments.contracts.errors import SettingsError
from deployments.generate.engines import start_engine
from tests.support.jobs import job, tokens_of
from tests.support.models import load, write_script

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


async def test_words_depend_only_on_their_position(engine):
    words = await tokens_of(engine, job([5], 8, stop=[2]))
    assert await tokens_of(engine, job([6, 7, 8], 6, stop=[2])) == words[2:]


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
