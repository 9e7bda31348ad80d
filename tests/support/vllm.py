"""Helpers for the tests that start vLLM. They hold on a GPU and on the simulated one."""

import json
import multiprocessing
import os
from contextlib import asynccontextmanager, nullcontext, suppress
from unittest.mock import patch

import numpy as np
import psutil
from safetensors.numpy import save_file

from deployments.generate.engines import start_engine
from tests.support.models import smol_folder

IS_SIMULATED = "SIMULATED_GPU" in os.environ
SMALL = {"max_model_len": 2048, "enforce_eager": True, "gpu_memory_utilization": 0.3}


def simulated(**settings):
    """Engine arguments for the simulated GPU, which a real one ignores."""
    return {"additional_config": {"simulated_gpu": settings}}


REAL_WEIGHTS = SMALL | simulated(real_logits=True)
EXACT = REAL_WEIGHTS | {"dtype": "float32"}
RANDOM_WEIGHTS = SMALL | {"load_format": "dummy"} | simulated(step_ms=0)


def two_layers(vocabulary_size):
    config = json.loads((smol_folder() / "config.json").read_bytes())
    return config | {"vocab_size": vocabulary_size, "num_hidden_layers": 2, "eos_token_id": None}


def _fork_server():
    """Has engines fork from one process that has imported vLLM. Importing it is most of a simulated engine's start."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.v1.engine.core", "simulated_gpu.worker"])
    return patch("vllm.v1.engine.utils.get_mp_context", lambda: context)


@asynccontextmanager
async def started(model, spawn=False):
    """With `spawn`, the engine's process inherits the test's own output and environment."""
    forks = IS_SIMULATED and model.spec.engine == "vllm" and not spawn
    # In a replica, vLLM spawns by itself. A graph must not inherit this, or its engine is not told Ray's address.
    with patch.dict(os.environ, VLLM_WORKER_MULTIPROC_METHOD="spawn"), _fork_server() if forks else nullcontext():
        engine = start_engine(model)
    try:
        await engine.prepare()
        yield engine
    finally:
        engine.close()


def engine_cores(parent=None):
    found = []
    for process in (parent or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if "EngineCore" in "".join(process.cmdline()):
                found.append(process)
    return found


def write_adapter(folder, rank=4):
    """For SmolLM2, in PEFT's format, with random weights large enough to change what it says."""
    config = json.loads((smol_folder() / "config.json").read_bytes())
    width, chance = config["hidden_size"], np.random.default_rng(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": chance.normal(
            0, 0.2, shape
        ).astype("f4")
        for layer in range(config["num_hidden_layers"])
        for side, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)
