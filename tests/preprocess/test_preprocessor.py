import pytest

from deployments.contracts.errors import ContextOverflow
from deployments.contracts.request import Request, Sampling, Truncation
from deployments.preprocess.preprocessor import Preprocessor
from tests.support.models import load, variant


def prepare(model, prompt=(5, 6, 7), **fields):
    return Preprocessor(model).prepare(Request(model="m", inputs=[list(prompt)], **fields))


def test_sampling_comes_from_the_file_then_the_operator_then_the_request(tmp_path):
    file = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": None, "max_new_tokens": 7}
    folder = variant(tmp_path, generation_config=file)
    overrides = {"override_generation_config": {"top_p": 0.8}}
    prompt = prepare(load(folder, engine_args=overrides), sampling={"temperature": 0.0})
    assert prompt.sampling == Sampling(temperature=0, top_p=0.8, top_k=20)
    assert prompt.sequences[0].max_tokens == 7
    assert prepare(load(folder), max_tokens=9).sequences[0].max_tokens == 9
    assert prepare(load(folder, engine_args=overrides | {"generation_config": "vllm"})).sampling == Sampling(top_p=0.8)


@pytest.mark.parametrize(("asked", "given"), [(None, 7), (3, 3), (10**30, 7)])
def test_the_limit_is_lowered_to_the_room_left(asked, given):
    assert prepare(load(engine_args={"max_model_len": 10}), max_tokens=asked).sequences[0].max_tokens == given


@pytest.mark.parametrize(("length", "sizes"), [(11, "11 tokens > 10 maximum"), (10, "10 tokens > 9 maximum")])
def test_overflow(length, sizes):
    with pytest.raises(ContextOverflow) as raised:
        prepare(load(engine_args={"max_model_len": 10}), range(length))
    assert raised.value.message == f"prompt is too long: {sizes}; the input exceeds the context window"


@pytest.mark.parametrize(
    ("truncation", "kept"),
    [(Truncation(2), [18, 19]), (Truncation(2, "right"), [0, 1]), (Truncation(None), [17, 18, 19])],
)
def test_truncation(truncation, kept):
    model = load(engine_args={"max_model_len": 10})
    assert prepare(model, range(20), max_tokens=7, truncation=truncation).sequences[0].prompt_ids == kept


def test_each_choice_has_its_own_seed():
    prompt = Preprocessor(load()).prepare(Request(model="m", inputs=[[1], [2]], n=2, seed=7))
    expected = [(0, [1], 7), (1, [1], 8), (2, [2], 7), (3, [2], 8)]
    assert [(s.choice, s.prompt_ids, s.seed) for s in prompt.sequences] == expected
