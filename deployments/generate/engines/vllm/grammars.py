"""Has vLLM validate each grammar only once, and in a thread.

By default, `add_request` parses the grammar of every request on the event loop, where all streams wait for it. An agent
sends the same grammar with every turn.
"""

import asyncio

from vllm import SamplingParams
from vllm.config import ModelConfig, SpeculativeConfig, StructuredOutputsConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import TokenizerLike

from deployments.runtime.memory import Cache, size_of

_XGRAMMAR = StructuredOutputsConfig(backend="xgrammar")
"""The backend is always xgrammar, whatever the engine's default, because no other reads Baton's structural tags."""


class ParamsWithCheckedGrammar(SamplingParams):
    """Sampling parameters that skip grammar validation, so `structured_outputs` must come from `CheckedGrammars`."""

    def verify(
        self,
        model_config: ModelConfig,
        speculative_config: SpeculativeConfig | None,
        structured_outputs_config: StructuredOutputsConfig | None,
        tokenizer: TokenizerLike | None,
    ) -> None:
        super().verify(model_config, speculative_config, None, tokenizer)


class CheckedGrammars:
    def __init__(self, config: ModelConfig, tokenizer: TokenizerLike | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._known: Cache[str, StructuredOutputsParams] = Cache("checked_grammars")

    async def check(self, grammar: str) -> StructuredOutputsParams:
        if (checked := self._known.get(grammar)) is None:
            checked = StructuredOutputsParams(structural_tag=grammar)
            params = SamplingParams(structured_outputs=checked)
            await asyncio.to_thread(params.verify, self._config, None, _XGRAMMAR, self._tokenizer)
            self._known.put(grammar, checked, size_of([grammar, checked, vars(checked)]))
        return checked
