"""The application's `args`."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import EngineName
from deployments.families import known_family
from serve_app.store.url import normal_url
from serve_app.tools.settings import ServerSettings, checked_url, one_server_each
from serve_app.validation import Lenient, field_path, problem

Schema = TypeVar("Schema", bound=BaseModel)


class ModelSettings(Lenient):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    source: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    aliases: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    engine: EngineName | None = None
    engine_args: dict[str, Any] = Field(default_factory=dict)
    family: str | None = None
    replicas: PositiveInt = 1
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    trust_markers: bool = False
    constrain_tools: bool = True

    @property
    def served_name(self) -> str:
        return self.name or self.source

    @field_validator("aliases", mode="before")
    @classmethod
    def _one_or_more(cls, aliases: Any) -> Any:
        return [aliases] if isinstance(aliases, str) else aliases

    _known_family = field_validator("family")(known_family)


class Settings(Lenient):
    model_config = ConfigDict(extra="forbid")

    models: list[ModelSettings] = Field(min_length=1)
    force_include_usage: bool = False
    reasoning_field: Literal["reasoning", "reasoning_content"] = "reasoning"
    replace_media: bool = False
    log_token_ids: bool = False
    store: str | None = None
    """A URL or "off". None is the file in the data folder of the user who runs Ingress."""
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
        names = [name for model in models for name in dict.fromkeys([model.served_name, *model.aliases])]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are named {repeated[0]!r}")
        return models


def read_settings(args: Mapping[str, Any]) -> Settings:
    return checked(
        Settings, args, keys=[*Settings.model_fields, *ModelSettings.model_fields, *ServerSettings.model_fields]
    )


def checked(schema: type[Schema], values: Any, *, under: tuple[str, ...] = (), keys: Iterable[str] = ()) -> Schema:
    """Validate settings, or raise a `SettingsError` that names the key. `keys` are offered for a misspelt one."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        # A misspelt key also shows as a missing one, which says less.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        path = field_path([*under, *error["loc"]]) or "args"
        if error["type"] != "extra_forbidden":
            raise SettingsError(f"The setting `{path}` {problem(error)}.") from None
        key = str(error["loc"][-1])
        nearest = difflib.get_close_matches(key, {*schema.model_fields, *keys} - {key}, n=1, cutoff=0)[0]
        raise SettingsError(f"There is no setting `{path}`. The nearest is `{nearest}`.") from None
