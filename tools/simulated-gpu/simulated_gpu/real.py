"""Logits from Transformers, one sequence at a time."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache
from vllm.config import VllmConfig

from simulated_gpu.lora import Adapter
from simulated_gpu.sampler import Logits
from simulated_gpu.sequence import Sequence


class RealModel:
    def __init__(self, config: VllmConfig, adapters: Mapping[int, Adapter]) -> None:
        self._adapters = adapters
        model = config.model_config
        self._last: Sequence | None = None
        if config.load_config.load_format == "dummy":
            torch.manual_seed(0)
            self._model = AutoModelForCausalLM.from_config(model.hf_config, dtype=torch.float32).eval()
        else:
            self._model = AutoModelForCausalLM.from_pretrained(
                model.model, revision=model.revision, dtype=torch.float32
            )

    def certain_token(self, sequence: Sequence) -> int | None:
        return None

    @torch.inference_mode()
    def next_logits(self, sequence: Sequence) -> Logits:
        if sequence.past is None:
            sequence.past = self._shared_past(sequence)
        self._last = sequence
        unread = sequence.tokens[sequence.past.get_seq_length() if sequence.past else 0 :]
        result = self._forward(sequence, unread, past_key_values=sequence.past, use_cache=True, logits_to_keep=1)
        sequence.past = result.past_key_values
        logits: Logits = result.logits[0, -1].numpy()
        return logits

    @torch.inference_mode()
    def prompt_logits(self, sequence: Sequence) -> list[Logits]:
        return list(self._forward(sequence, sequence.tokens, use_cache=False).logits[0, :-1].numpy())

    def _forward(self, sequence: Sequence, tokens: list[int], **options: Any) -> Any:
        with self._adapters[sequence.adapter_id].applied(self._model) if sequence.adapter_id else nullcontext():
            return self._model(torch.tensor([tokens]), **options)

    def _shared_past(self, sequence: Sequence) -> Cache | None:
        """A copy of the previous sequence's KV cache for the prefix that it shares with this one.

        This saves time when a reply resumes under a grammar, which sends many requests with the same prefix.
        """
        if self._last is None or self._last.adapter_id != sequence.adapter_id or any(self._last.past.is_sliding):
            return None
        known = self._last.past.get_seq_length()
        most = min(known, len(sequence.tokens) - 1)
        shared = next((at for at in range(most) if self._last.tokens[at] != sequence.tokens[at]), most)
        if not shared:
            return None
        past: Cache = copy.deepcopy(self._last.past)
        past.crop(shared - known)
        return past
