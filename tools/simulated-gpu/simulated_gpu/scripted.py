"""Logits that favour the replies of a script, so that a client can be led through a tool loop without weights.

    {"when": "high water", "token_ids": [3371, 216, 37, 2]}

The sampler still applies the grammar, so a reply that it forbids comes out changed.
"""

from pathlib import Path

import msgspec
import numpy as np
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from simulated_gpu.made_up import DECISIVE_LEAD, MadeUpModel
from simulated_gpu.sampler import Logits
from simulated_gpu.sequence import Sequence


class Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    when: str
    token_ids: list[int]


class ScriptedModel(MadeUpModel):
    def __init__(self, config: ModelConfig, script: Path) -> None:
        super().__init__(config)
        self._tokenizer = cached_tokenizer_from_config(config)
        self._size = config.get_vocab_size()
        self._lines = msgspec.json.Decoder(Line).decode_lines(script.read_bytes())

    def certain_token(self, sequence: Sequence) -> int | None:
        return None

    def next_logits(self, sequence: Sequence) -> Logits:
        if sequence.scripted is None:
            sequence.scripted = self._reply(sequence.tokens[: sequence.prompt_length])
        if (position := len(sequence.generated)) >= len(sequence.scripted):
            return super().next_logits(sequence)
        logits = np.zeros(self._size, dtype=np.float32)
        logits[sequence.scripted[position]] = DECISIVE_LEAD
        return logits

    def _reply(self, prompt: list[int]) -> list[int]:
        """The token ids of the script's line whose `when` occurs latest in the prompt."""
        assert self._tokenizer is not None
        text = self._tokenizer.decode(prompt, skip_special_tokens=False)
        found = [line for line in self._lines if line.when in text]
        return max(found, key=lambda line: text.rfind(line.when)).token_ids if found else []
