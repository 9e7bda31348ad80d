"""Applies a LoRA adapter to the Transformers model that computes real logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.config import VllmConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class Adapter:
    def __init__(self, request: LoRARequest, config: VllmConfig) -> None:
        """Load the adapter, and validate its config as vLLM does on a GPU."""
        assert config.lora_config is not None
        folder = get_adapter_absolute_path(request.lora_path)
        peft = PEFTHelper.from_local_dir(folder, config.model_config.max_model_len)
        peft.validate_legal(config.lora_config)
        self._scale = peft.vllm_lora_scaling_factor
        self._weights = load_file(Path(folder) / "adapter_model.safetensors")

    @contextmanager
    def applied(self, model: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in (key.removesuffix(_DOWN) for key in self._weights if key.endswith(_DOWN)):
                layer = model.get_submodule(name.removeprefix(_PREFIX))
                hooks.enter_context(layer.register_forward_hook(partial(self._add, name)))
            yield

    def _add(self, name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = (self._weights[name + suffix].float() for suffix in (_DOWN, _UP))
        return output + self._scale * (inputs[0] @ down.T @ up.T)
