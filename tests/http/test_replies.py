"""An unstreamed body is collected from the events that a stream would send."""

import pytest

from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model


@pytest.mark.parametrize("logprobs", [None, 1])
async def test_interleaved_choices_are_collected_apart(logprobs):
    graph = LocalGraph(scripted_model(step_ms=1))
    request = {"prompt": ["hello", "12:10"], "n": 2, "max_tokens": 50, "logprobs": logprobs, "return_token_ids": True}
    chunks = [chunk["choices"][0] for chunk in await graph.complete(**request, stream=True)]
    assert [chunk["index"] for chunk in chunks] != sorted(chunk["index"] for chunk in chunks)
    choices = (await graph.complete(**request))["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    for choice in choices:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert choice["text"] == "".join(chunk["text"] for chunk in own)
        assert choice["token_ids"] == [token_id for chunk in own for token_id in chunk["token_ids"]]
        if logprobs:
            assert choice["logprobs"]["tokens"] == [token for chunk in own for token in chunk["logprobs"]["tokens"]]
