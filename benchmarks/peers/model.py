"""The model that all servers load: SmolLM2's tokenizer, on random weights of a chosen shape."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.models import smol_folder, variant

NAME = "m"

# SmolLM2's own template has no tools, and each server would make up for that in its own way.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTEXT = 131072
_ENGINE_ARGS = {"load_format": "dummy", "max_model_len": _CONTEXT, "scheduling_policy": "priority"}


@dataclass(frozen=True)
class Size:
    shape: dict[str, int]
    engine_args: dict[str, Any]
    divisor: int
    """Of the workloads' users and of the long history."""


def _constraints(layers: int, heads: int, head_dim: int, intermediate: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "head_dim": head_dim,
        "hidden_size": heads * head_dim,
        "intermediate_size": intermediate,
        "max_position_embeddings": _CONTEXT,
    }


SIZES = {
    "8b": Size(
        _constraints(32, 32, 128, 14336),
        _ENGINE_ARGS
        | {
            "max_num_seqs": 512,
            "max_num_batched_tokens": 8192,
            "kv_cache_memory_bytes": 50_000_000_000,
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        },
        divisor=1,
    ),
    "tiny": Size(_constraints(1, 4, 32, 256), _ENGINE_ARGS | {"enforce_eager": True, "dtype": "float32"}, divisor=16),
}


def write_model(folder: Path, size: Size) -> Path:
    config, tokenizer = (json.loads((smol_folder() / f"{n}.json").read_text()) for n in ("config", "tokenizer_config"))
    tokenizer |= {"chat_template": _TEMPLATE, "model_max_length": _CONTEXT}
    return variant(folder, config=config | size.shape, tokenizer_config=tokenizer, model=None)
