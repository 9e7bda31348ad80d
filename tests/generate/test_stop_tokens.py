import pytest

from deployments.contracts.request import Decoding
from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from tests.support.local import LocalGraph
from tests.support.models import KIMI, QWEN, load, reference, variant, write_script


def test_every_source_counts(tmp_path):
    folder = variant(
        tmp_path,
        config={"eos_token_id": 10, "text_config": {"eos_token_id": [11, 12]}},
        generation_config={"eos_token_id": [13]},
        tokenizer_config={"eos_token": {"content": "<file_sep>"}},
    )
    end_ids = end_token_ids(load(folder, family="hermes"))
    assert end_ids == [2, 0, 5, 10, 11, 12, 13]
    assert stop_token_ids(end_ids, Decoding(stop_token_ids=[99])) == {*end_ids, 99}
    assert stop_token_ids(end_ids, Decoding(stop_token_ids=[99], ignore_eos=True)) == {99}


def test_overrides_count():
    overrides = {"hf_overrides": {"eos_token_id": 7}, "override_generation_config": {"eos_token_id": [8]}}
    assert end_token_ids(load(engine_args=overrides)) == [2, 7, 8]


@pytest.mark.parametrize(
    ("name", "family", "expected"),
    [
        ("moonshotai--Kimi-K2-Instruct", "plain", {163585, 163586}),  # From its files alone.
        (KIMI, "plain", {163585}),  # This copy has no generation config, so the family must supply the rest.
        (KIMI, None, {163585, 163586}),
        (QWEN, None, {151643, 151645}),
    ],
)
def test_published_models(name, family, expected):
    assert set(end_token_ids(load(reference(name), family=family))) == expected


@pytest.mark.parametrize("end", ["<|im_end|>", "[EOS]"])
async def test_kimi_stops_at_either_end_token(end, tmp_path):
    script = write_script(tmp_path / "script", [{"when": "hello", "output": f"Hi{end} and on"}])
    graph = LocalGraph(load(reference(KIMI), engine_args={"script": script}))
    assert (await graph.complete())["choices"][0]["text"] == "Hi"
    assert (await graph.complete(ignore_eos=True, max_tokens=4))["choices"][0]["text"] == "Hi and on"
