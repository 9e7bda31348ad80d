"""The settings: the JSON object in `SIMULATED_GPU`, overridden by an engine's `additional_config["simulated_gpu"]`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from simulated_gpu import VARIABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Milliseconds = Annotated[float, msgspec.Meta(ge=0)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    step_ms: Milliseconds = 7
    token_ms: Milliseconds = 0.025
    sequence_ms: Milliseconds = 0.02
    kv_tokens: Annotated[int, msgspec.Meta(gt=0)] = 400_000
    real_logits: bool = False
    script: str | None = None

    def __post_init__(self) -> None:
        if self.real_logits and self.script:
            raise ValueError("`real_logits` and `script` exclude each other")

    def step_seconds(self, sequences: int, prefilled_tokens: int) -> float:
        return (self.step_ms + self.sequence_ms * sequences + self.token_ms * prefilled_tokens) / 1000


def read_settings(config: "VllmConfig") -> Settings:
    own = config.additional_config.get("simulated_gpu", {}) if isinstance(config.additional_config, dict) else {}
    try:
        shared = msgspec.json.decode(os.environ[VARIABLE] or "{}", type=dict[str, Any])
        return msgspec.convert(shared | msgspec.convert(own, dict[str, Any]), Settings)
    except msgspec.DecodeError as error:
        raise ValueError(f"The simulated GPU's settings are not valid: {error}") from None
