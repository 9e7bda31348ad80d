"""An engine that cannot serve says why before it takes a request."""

import os

import pytest
from ray._private.worker import global_worker

from deployments.contracts.errors import SettingsError
from tests.support.models import load
from tests.support.vllm import RANDOM_WEIGHTS, engine_cores, started, write_adapter

pytestmark = pytest.mark.vllm


async def test_the_engines_own_error_is_quoted(tmp_path, monkeypatch, capfd):
    with (tmp_path / "worker.out").open("w") as output:  # As in a Ray worker. `capfd` undoes it.
        os.dup2(output.fileno(), 1)
    monkeypatch.setattr(global_worker, "_out_filepath", output.name)
    model = load(engine="vllm", engine_args=RANDOM_WEIGHTS | {"num_gpu_blocks_override": 2})
    with pytest.raises(SettingsError, match=r"KV cache is needed.*worker\.out"):
        async with started(model, spawn=True):
            pass


async def test_a_broken_adapter_is_named_and_leaves_no_engine(tmp_path):
    write_adapter(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_text("cut off")
    with pytest.raises(SettingsError, match="The adapter 'tuned' cannot be loaded"):
        async with started(load(engine="vllm", engine_args=RANDOM_WEIGHTS, adapters={"tuned": str(tmp_path)})):
            pass
    assert engine_cores() == []
