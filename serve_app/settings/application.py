"""The schema of the Serve application's `args`, with errors that name the wrong key."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import DEFAULT_MAX_HOLD_S, EngineName
from deployments.runtime.memory import DEFAULT_CACHE_MIB
from serve_app.settings.family import family_setting
from serve_app.settings.hooks import HookSettings
from serve_app.settings.scaling import CacheSize, EngineAutoscaling, Stages, StageSettings
from serve_app.settings.sharing import KeyPolicy, RecorderSettings
from serve_app.settings.store import normal_url
from serve_app.settings.tools import ServerSettings, checked_url, one_server_each
from serve_app.settings.validation import Lenient, field_path, problem

Schema = TypeVar("Schema", bound=BaseModel)
OneOrMore = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class ModelSettings(StageSettings):
    """One entry of `models`, or all the `args` of an external model's application."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    source: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    aliases: OneOrMore = Field(default_factory=list)
    engine: EngineName | None = None
    engine_args: dict[str, Any] = Field(default_factory=dict)
    family: Annotated[str | dict[str, Any] | None, BeforeValidator(family_setting)] = None
    replicas: PositiveInt = 1
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    trust_markers: bool = False
    constrain_tools: bool = True
    adapters: dict[Annotated[str, Field(min_length=1)], Annotated[str, Field(min_length=1)]] = Field(
        default_factory=dict
    )
    max_waiting: PositiveInt = 512
    max_hold_s: float = Field(DEFAULT_MAX_HOLD_S, ge=0, le=3600)
    stall_timeout_s: PositiveFloat = 300
    resume_timeout_s: PositiveFloat = 600
    autoscaling: EngineAutoscaling | None = None

    @property
    def served_name(self) -> str:
        return self.name or self.source

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.autoscaling and "replicas" in self.model_fields_set:
            raise ValueError("it can have `replicas` or `autoscaling`, but not both")
        if both := {self.served_name, *self.aliases} & set(self.adapters):
            raise ValueError(f"an adapter and its model are both named {both.pop()!r}")
        return self


class AdmissionLimits(Lenient):
    """What Ingress admits and records. These can also be set in its `user_config`, which needs no restart."""

    model_config = ConfigDict(extra="forbid")

    key_limits: dict[str, NonNegativeInt] = Field(default_factory=dict)
    keys: dict[str, KeyPolicy] = Field(default_factory=dict)
    """By the name of the API key, or `*`."""
    recorder: RecorderSettings = RecorderSettings()
    max_requests: int = Field(2000, ge=1, le=4000)
    start_timeout_s: PositiveFloat = 120
    batch_concurrency: int = Field(256, ge=1, le=2048)


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/*]+/?", origin):
        raise ValueError("it must be an origin such as https://example.org, or *")
    return origin.lower().rstrip("/")


class MediaUrls(Lenient):
    """Which images and PDFs Ingress fetches for clients."""

    model_config = ConfigDict(extra="forbid")

    fetch: bool = True
    allowed_domains: OneOrMore = Field(default_factory=list)
    """If there are any, only these and their subdomains."""
    private_networks: list[IPvAnyNetwork] = Field(default_factory=list)
    """The exceptions to the rule that an address must be public."""
    timeout_s: float = Field(default=15, gt=0, le=300)


class Settings(AdmissionLimits):
    models: list[ModelSettings] = Field(default_factory=list)
    model_applications: OneOrMore = Field(default_factory=list)
    stages: Stages = Stages()
    cache_mib: CacheSize = DEFAULT_CACHE_MIB
    """For each replica, unless its stage or model has its own."""
    http: bool = True
    """False leaves HTTP to a FastAPI deployment in front, since Serve allows an application only one such."""
    allow_keyless: bool = False
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list)
    force_include_usage: bool = False
    reasoning_field: Literal["reasoning", "reasoning_content"] = "reasoning"
    replace_media: bool = False
    media_urls: MediaUrls = MediaUrls()
    log_token_ids: bool = False
    runtime_adapters: bool = False
    hooks: HookSettings = HookSettings()
    request_log: str | None = Field(None, min_length=1)
    """A file for the request log. None leaves its lines in the replica's own log."""
    store: str | None = None
    """A database URL, or "off". None means a SQLite file in the data folder of the user who runs Ingress."""
    response_ttl_days: float = Field(30, gt=0, le=365_000)
    mcp_servers: Annotated[dict[str, ServerSettings], AfterValidator(one_server_each)] = Field(default_factory=dict)
    mcp_allowed_urls: list[Annotated[str, AfterValidator(checked_url)]] = Field(default_factory=list)
    max_tool_rounds: PositiveInt = 30
    max_tool_output: int = Field(32_000, ge=100)
    tool_timeout_s: float = Field(150, gt=0, le=1500)

    @field_validator("store", mode="before")
    @classmethod
    def _store_url(cls, store: Any) -> Any:
        if store is False or store == "off":  # YAML reads a bare `off` as false.
            return "off"
        return normal_url(store) if isinstance(store, str) else store

    @field_validator("models")
    @classmethod
    def _distinct_names(cls, models: list[ModelSettings]) -> list[ModelSettings]:
        names = [
            name for model in models for name in dict.fromkeys([model.served_name, *model.aliases, *model.adapters])
        ]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are named {repeated[0]!r}")
        return models

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if not self.models and not self.model_applications:
            raise ValueError("it needs `models` or `model_applications`")
        if self.recorder.is_on and self.store == "off":
            raise ValueError("`recorder` needs the store, which is off")
        return self


def read_settings(args: Mapping[str, Any]) -> Settings:
    return checked(Settings, args)


def _keys_at(schema: Any, location: tuple[str | int, ...]) -> list[str]:
    """The keys that are valid at `location` in the settings, from which to suggest one for a misspelt key."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        if not location:
            return list(schema.model_fields)
        field = schema.model_fields.get(str(location[0]))
        return _keys_at(field.annotation, location[1:]) if field else []
    inner = location[1:] if get_origin(schema) in (list, dict) else location
    return [key for part in get_args(schema) for key in _keys_at(part, inner)]


def no_such_setting(path: str, key: str, keys: Iterable[str]) -> SettingsError:
    [nearest] = difflib.get_close_matches(key, list(keys), n=1, cutoff=0)
    return SettingsError(f"There is no setting `{path}`. The nearest is `{nearest}`.")


def checked(schema: type[Schema], values: Any, *, under: tuple[str, ...] = ()) -> Schema:
    """Validate settings, or raise a `SettingsError` that names the key."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        # A misspelt key is also reported as a missing one, but the error about the unknown key is more useful.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        path = field_path([*under, *error["loc"]]) or "args"
        if error["type"] != "extra_forbidden":
            raise SettingsError(f"The setting `{path}` {problem(error)}.") from None
        *place, key = error["loc"]
        raise no_such_setting(path, str(key), _keys_at(schema, tuple(place)) or schema.model_fields) from None
