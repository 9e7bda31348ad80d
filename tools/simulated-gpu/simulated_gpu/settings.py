"""The settings: the JSON object in `SIMULATED_GPU`, overridden by an engine's `additional_config["simulated_gpu"]`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from simulated_gpu import VARIABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Duration = Annotated[float, msgspec.Meta(ge=0)]


@dataclass
class Work:
    """What one step computes."""

    sequences: int = 0
    prefilled_tokens: int = 0
    decode_context: int = 0
    """The sum of the decoding sequences' lengths."""
    prefill_context: float = 0
    """The sum, over the prefilled tokens, of the context before each."""


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    step_ms: Duration = 7
    token_ms: Duration = 0.025
    sequence_ms: Duration = 0.02
    context_ns: Duration = 0
    prefill_context_ns: Duration = 0
    copy_ms: Duration = 0.003
    kv_tokens: Annotated[int, msgspec.Meta(gt=0)] = 400_000
    real_logits: bool = False
    script: str | None = None

    def __post_init__(self) -> None:
        if self.real_logits and self.script:
            raise ValueError("`real_logits` and `script` exclude each other")

    def step_seconds(self, work: Work) -> float:
        milliseconds = self.step_ms + self.sequence_ms * work.sequences + self.token_ms * work.prefilled_tokens
        nanoseconds = self.context_ns * work.decode_context + self.prefill_context_ns * work.prefill_context
        return milliseconds / 1e3 + nanoseconds / 1e9


def read_settings(config: "VllmConfig") -> Settings:
    own = config.additional_config.get("simulated_gpu", {}) if isinstance(config.additional_config, dict) else {}
    try:
        shared = msgspec.json.decode(os.environ[VARIABLE] or "{}", type=dict[str, Any])
        return msgspec.convert(shared | msgspec.convert(own, dict[str, Any]), Settings)
    except msgspec.DecodeError as error:
        raise ValueError(f"The simulated GPU's settings are not valid: {error}") from None
