"""The settings for a server that several teams share: what each API key may do, and which requests are recorded."""

from pydantic import ConfigDict, Field, PositiveInt

from serve_app.settings.validation import Lenient

MAX_PRIORITY = 2**31 - 1


class KeyPolicy(Lenient):
    """One entry of `keys`. What it leaves unset comes from the entry `*`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    admin: bool = False
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    models: list[str] | None = None
    tool_servers: list[str] | None = None
    """Labels from `mcp_servers`, and entries of `mcp_allowed_urls`. In both lists, `*` stands for any text."""
    weight: float = Field(default=1, ge=0.01, le=10_000)
    min_priority: int = Field(default=0, ge=-MAX_PRIORITY - 1, le=MAX_PRIORITY)
    own_cache: bool = False


class RecorderSettings(Lenient):
    """A request is recorded if any of the first three says so."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    sample: float = Field(default=0, ge=0, le=1)
    keys: list[str] = Field(default_factory=list)
    problems: bool = False
    max_mib: float = Field(default=1024, gt=0, le=2**20)
    max_age_days: float = Field(default=7, gt=0, le=365_000)

    @property
    def is_on(self) -> bool:
        return bool(self.sample or self.keys or self.problems)
