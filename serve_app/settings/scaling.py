"""The settings for where a stage's replicas run, how many there are and how much they cache."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from serve_app.settings.validation import Lenient

_TARGETS = {"Ingress": 128, "Preprocess": 4, "Postprocess": 128, "Generate": 32}
"""Each stage's default `target_ongoing_requests`.

Preprocess has a low one because its calls last milliseconds, whereas a stream counts for as long as it lasts.
"""

CacheSize = Annotated[int, Field(ge=0, le=2**20)]


class _Strict(Lenient):
    model_config = ConfigDict(extra="forbid")


class Autoscaling(_Strict):
    """The keys have the same names and meanings as in Serve's `autoscaling_config`."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt = 8
    initial_replicas: NonNegativeInt | None = None
    target_ongoing_requests: PositiveFloat | None = None
    upscale_delay_s: NonNegativeFloat = 20
    downscale_delay_s: NonNegativeFloat = 600
    downscale_to_zero_delay_s: NonNegativeFloat = 1800
    look_back_period_s: float = Field(30, ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        initial = self.min_replicas if self.initial_replicas is None else self.initial_replicas
        if not self.min_replicas <= initial <= self.max_replicas:
            raise ValueError("`min_replicas`, `initial_replicas` and `max_replicas` must be in that order")
        return self


class EngineAutoscaling(Autoscaling):
    target_kv_use: float = Field(0.8, gt=0, le=1)
    target_waiting: NonNegativeFloat = 4


class ActorOptions(_Strict):
    num_cpus: NonNegativeFloat | None = None
    num_gpus: NonNegativeFloat | None = None
    memory: PositiveInt | None = None
    resources: dict[str, PositiveFloat] | None = None
    accelerator_type: str | None = None
    label_selector: dict[str, str] | None = None


class StageSettings(_Strict):
    autoscaling: Autoscaling | None = None
    actor_options: ActorOptions = ActorOptions()
    cache_mib: CacheSize | None = None


class Stages(_Strict):
    Ingress: StageSettings = StageSettings()
    Preprocess: StageSettings = StageSettings()
    Postprocess: StageSettings = StageSettings()

    @model_validator(mode="after")
    def _ingress_stays(self) -> Self:
        if self.Ingress.autoscaling and not self.Ingress.autoscaling.min_replicas:
            raise ValueError("Ingress needs `min_replicas` of at least 1, for health checks and background responses")
        return self


def serve_autoscaling(stage: str, given: Autoscaling) -> dict[str, Any]:
    """Translate a stage's `autoscaling` setting into Serve's `autoscaling_config`."""
    config = {"target_ongoing_requests": _TARGETS[stage]} | given.model_dump(exclude_none=True)
    if stage == "Generate":
        targets = {key: config.pop(key) for key in ("target_kv_use", "target_waiting")}
        config["policy"] = {"policy_function": "deployments.generate.scaling:engine_load", "policy_kwargs": targets}
    # Serve's default of one sample every 10 s would be too coarse for a short look-back period.
    return config | ({"metrics_interval_s": given.look_back_period_s / 3} if given.look_back_period_s < 30 else {})
