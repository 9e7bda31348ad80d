"""The settings for tools on the server."""

import os
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from deployments.contracts.errors import SettingsError
from serve_app.settings.validation import Lenient

BuiltIn = Literal["web_search", "code_interpreter"]

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RESERVED_HEADER = re.compile("host|connection|upgrade|te|accept.*|content-.*|transfer-.*|mcp-.*", re.IGNORECASE)


def split_url(url: str) -> SplitResult:
    """Split an HTTP URL, or raise a `ValueError`. The error does not quote the URL, which may hold a credential."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch("[!-~]+", url):
            return parts
    except ValueError:
        pass
    raise ValueError("it must be an http or https URL, in ASCII and without spaces")


def checked_url(url: str) -> str:
    split_url(url)
    return url


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or _RESERVED_HEADER.fullmatch(name):
            raise ValueError(f"the header {name[:50]!r} cannot be set")
        if not re.fullmatch("[ -~]*", value.strip()):
            raise ValueError(f"the value of the header {name[:50]!r} must be printable ASCII")
    return {name.lower(): value.strip() for name, value in headers.items()}


Url = Annotated[str, AfterValidator(lambda url: url if _VARIABLE.search(url) else checked_url(url))]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]


class ServerSettings(Lenient):
    """One entry of `mcp_servers`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    url: Url | None = None
    transport: Literal["http", "sse"] | None = None
    headers: Headers = Field(default_factory=dict)
    command: Annotated[list[str], Field(min_length=1)] | None = None
    env: dict[str, str] = Field(default_factory=dict)
    serves: Annotated[list[BuiltIn], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = Field(
        default_factory=list
    )

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("it needs either `url` or `command`")
        if (self.headers or self.transport) if self.command else self.env:
            raise ValueError("`headers` and `transport` go with `url`, and `env` with `command`")
        return self

    def expanded(self, label: str) -> dict[str, Any]:
        """The fields, with each `${NAME}` replaced by that variable from this process's environment."""

        def variable(match: re.Match[str]) -> str:
            if match[1] not in os.environ:
                raise SettingsError(f"`mcp_servers.{label}` needs the variable {match[1]}, which is not set.")
            return os.environ[match[1]].strip()

        def expand(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: expand(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(expand, value))
            return _VARIABLE.sub(variable, value) if isinstance(value, str) else value

        fields: dict[str, Any] = expand(self.model_dump())
        return fields


def one_server_each(servers: dict[str, ServerSettings]) -> dict[str, ServerSettings]:
    served = [kind for server in servers.values() for kind in set(server.serves)]
    if twice := [kind for kind in served if served.count(kind) > 1]:
        raise ValueError(f"two servers serve `{twice[0]}`")
    return servers
