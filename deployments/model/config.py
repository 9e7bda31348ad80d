"""Reads a model's `config.json` or `params.json`, and its `generation_config.json`, with the operator's overrides."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.contracts.request import Sampling
from deployments.model.files import read_object

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
# With these kinds of scaling, a config's length is already the scaled one.
_SCALED_ALREADY = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_PARAMS_DEFAULTS = {"max_position_embeddings": 128_000}  # As vLLM assumes for a `params.json` that names none.


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. They replace values, except that nested configs such as `text_config` are merged."""
    merged = {**base, **overrides}
    for key in base.keys() & overrides.keys():
        if key.endswith("_config") and isinstance(base[key], dict) and isinstance(overrides[key], dict):
            merged[key] = _merged(base[key], overrides[key])
    return merged


class ModelConfig:
    def __init__(self, folder: Path, engine_args: Mapping[str, Any]) -> None:
        config, overrides = read_object(folder / "config.json"), engine_args.get("hf_overrides", {})
        params = {key: value for key, value in read_object(folder / "params.json").items() if value is not None}
        self.root = _merged(config, overrides)
        base = _PARAMS_DEFAULTS | params if params and not config else {}
        self.text: dict[str, Any] = {**base, **self.root, **(self.root.get("text_config") or {})}
        # vLLM prefers Mistral's `params.json` to `config.json`, and would refuse a context beyond its length.
        self._params_lengths = [] if overrides else [int(params[key]) for key in _LENGTH_KEYS if params.get(key)]
        self._overrides: dict[str, Any] = engine_args.get("override_generation_config", {})
        self._use_defaults = engine_args.get("generation_config") != "vllm"
        self.generation = read_object(folder / "generation_config.json") | self._overrides

    def eos_token_ids(self) -> Iterator[tuple[int, str]]:
        """Yield each EOS token id with the name of the file that lists it."""
        places = {
            "config.json": self.root,
            "config.json (text_config)": self.root.get("text_config") or {},
            "generation_config.json": self.generation,
        }
        for place, config in places.items():
            value = config.get("eos_token_id")
            for token in value if isinstance(value, list) else [value]:
                if isinstance(token, int) and token >= 0:
                    yield token, place

    def context_length(self) -> int | None:
        """The length that the model was built for, derived as vLLM derives it."""
        length = self._configured_length()
        return None if length is None else min([length, *self._params_lengths])

    def _configured_length(self) -> int | None:
        lengths = [self.text[key] for key in _LENGTH_KEYS if self.text.get(key)]
        length = self.text.get("model_max_length") or min(lengths, default=None)
        if length is None:
            return None
        rope = self.text.get("rope_scaling") or self.text.get("rope_parameters") or {}
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "longrope":
            return int(self.text.get("original_max_position_embeddings", length))
        if kind in _SCALED_ALREADY or "gemma3" in self.root.get("model_type", ""):
            return int(length)
        return int(length * (rope.get("factor") or 1))

    def sampling(self) -> Sampling:
        given = self._defaults()
        defaults = {key: given[key] for key in Sampling.__struct_fields__ if given.get(key) is not None}
        try:
            return msgspec.convert(defaults, Sampling)
        except msgspec.ValidationError as error:
            raise SettingsError(f"The generation config holds a wrong value: {error}") from None

    def max_tokens(self) -> int | None:
        """The token limit of a request that sets none."""
        limit = self._defaults().get("max_new_tokens")
        return None if limit is None else int(limit)  # A file may write it as 8192.0.

    def _defaults(self) -> dict[str, Any]:
        return self.generation if self._use_defaults else self._overrides
