"""The simulated GPU's times, worked out without an engine."""

from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


def test_a_step_takes_longer_with_the_context_that_it_decodes_and_prefills():
    from simulated_gpu.batch import Batch
    from simulated_gpu.settings import Settings

    def request(name, tokens, prompt, computed):
        lengths = {"prefill_token_ids": [0] * tokens, "prompt_len": prompt, "num_computed_tokens": computed}
        return SimpleNamespace(req_id=name, sampling_params=None, pooling_params=None, lora_request=None, **lengths)

    plan = SimpleNamespace(
        finished_req_ids=set(),
        preempted_req_ids=None,
        scheduled_cached_reqs=SimpleNamespace(req_ids=[], num_computed_tokens=[]),
        scheduled_new_reqs=[request("decodes", 3000, 2900, 2999), request("prefills", 5000, 5000, 1000)],
        num_scheduled_tokens={"decodes": 1, "prefills": 200},
    )
    settings = Settings(step_ms=6, sequence_ms=0, token_ms=0.015, context_ns=15, prefill_context_ns=0.7)
    seconds = settings.step_seconds(Batch(None, None).begin(plan))
    assert seconds == pytest.approx(6e-3 + 3000 * 15e-9 + 200 * (15e-6 + 1100 * 0.7e-9))
