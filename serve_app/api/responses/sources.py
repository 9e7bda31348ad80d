"""Reading the tools that the server runs: `mcp`, and the built-in ones."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field

from deployments.contracts.errors import InvalidRequest
from serve_app.http.body import validated
from serve_app.settings.tools import BuiltIn, Headers, checked_url, split_url
from serve_app.settings.validation import Lenient, field_path
from serve_app.store.records import Item
from serve_app.tools import meta
from serve_app.tools.address import Address
from serve_app.tools.records import ApprovedCall, Filter, ListedTool, ToolSelector, ToolSource
from serve_app.tools.registry import ServerRegistry

Location = tuple[str | int, ...]

_SEARCH_TYPES = ("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11")


def built_in(kind: str) -> BuiltIn | None:
    return "web_search" if kind.startswith("web_search") else "code_interpreter" if kind == "code_interpreter" else None


class _Filter(Lenient):
    tool_names: list[str] | None = None
    read_only: bool | None = None

    def neutral(self) -> Filter:
        return Filter(self.tool_names, self.read_only)


class _Approval(Lenient):
    always: _Filter | None = None
    never: _Filter | None = None


def _as_approval(given: Any) -> Any:
    if given in ("always", "never"):
        return {given: {"tool_names": None}}
    if not isinstance(given, dict):
        raise ValueError("it must be 'always', 'never' or an object")
    # An empty `never` filter would match every tool, so it is treated as absent.
    never = given.get("never")
    is_empty = isinstance(never, dict) and never.get("tool_names") is None and never.get("read_only") is None
    return given | {"never": None} if is_empty else given


class _Mcp(Lenient):
    server_label: str = Field(pattern=r"^[\w.-]{1,64}$")
    server_url: Annotated[str, AfterValidator(checked_url)] | None = None
    server_description: str = ""
    headers: Headers = Field(default_factory=dict)
    authorization: str | None = None
    allowed_tools: Annotated[_Filter, BeforeValidator(lambda v: {"tool_names": v} if isinstance(v, list) else v)] = (
        _Filter()
    )
    require_approval: Annotated[_Approval, BeforeValidator(_as_approval)] = _Approval()


class _Authorized(Lenient):
    headers: Headers


class _Domains(Lenient):
    allowed_domains: list[str] = Field(default_factory=list, max_length=100)


class _Search(Lenient):
    external_web_access: bool = True
    filters: _Domains = _Domains()


class ToolSources:
    """The tool servers that one request declares."""

    def __init__(self, registry: ServerRegistry) -> None:
        self.by_label: dict[str, ToolSource] = {}
        self.addresses: dict[str, Address] = {}
        self._registry = registry

    def add(self, entry: dict[str, Any], location: Location) -> dict[str, Any] | None:
        """Reads one entry of `tools`.

        Returns its form for the response object, which holds no credential, or None if this server does not offer the
        tool.
        """
        path, kind = field_path(location), built_in(str(entry["type"]))
        if kind is None:
            return self._mcp(entry, location)
        if kind not in self._registry.built_in or _label(kind) in self.by_label:
            return None
        source = ToolSource(kind=kind, label=_label(kind), param=path, server=self._registry.built_in[kind])
        echo: dict[str, Any]
        if kind == "web_search":
            search = validated(_Search, entry, under=location)
            if not search.external_web_access:  # The client wants only cached results, and Baton has no such cache.
                return None
            echo = {"type": entry["type"] if entry["type"] in _SEARCH_TYPES else kind}
            if domains := search.filters.allowed_domains:
                source.meta[meta.ALLOWED_DOMAINS], echo["filters"] = domains, {"allowed_domains": domains}
        else:
            container = entry.get("container") or "auto"
            if container.get("file_ids") if isinstance(container, dict) else container != "auto":
                message = f"`{path}.container` names a container or files, but each response starts with an empty one."
                raise InvalidRequest(message, f"{path}.container")
            echo = {"type": kind, "container": {"type": "auto"}}
        self.by_label[source.label] = source
        return echo

    def pick(self, kind: str, label: str | None, name: str | None) -> ToolSelector | None:
        found = self.by_label.get(_label(served) if (served := built_in(kind)) else label or "")
        return ToolSelector(found.label, name if found.kind == "mcp" else None) if found else None

    async def with_known_tools(self, items: list[Item]) -> list[ToolSource]:
        """Returns the sources, with the tools that are already known.

        A listing from earlier in the conversation is reused, unless it was made with a different filter or lacks a tool
        that the request names.
        """
        listings = {i["server_label"]: i for i in items if i["type"] == "mcp_list_tools" and not i.get("error")}
        for source in self.by_label.values():
            if source.kind != "mcp":
                source.tools = await self._registry.built_in_tools(source.server or "")
            elif (item := listings.get(source.label)) and item.get("filter") in (
                None,
                msgspec.to_builtins(source.allowed),
            ):
                tools = msgspec.convert(item["tools"], list[ListedTool])
                source.tools = tools if {tool.name for tool in tools} >= set(source.allowed.names or ()) else None
        return list(self.by_label.values())

    def approved(self, earlier: list[Item], new: list[Item]) -> Iterator[ApprovedCall]:
        """The calls that the input approves and that have not been run."""
        items = earlier + new
        requests = {item["id"]: item for item in items if item["type"] == "mcp_approval_request"}
        settled = {item.get("approval_request_id") for item in items if item["type"] == "mcp_call"}
        settled |= {item["approval_request_id"] for item in earlier if item["type"] == "mcp_approval_response"}
        for index, item in enumerate(new):
            if item["type"] != "mcp_approval_response":
                continue
            param, request_id = f"input[{index}].approval_request_id", item["approval_request_id"]
            if (request := requests.get(request_id)) is None:
                raise InvalidRequest(f"`{param}` is {request_id[:100]!r}, but no earlier request has that id.", param)
            if item["approve"] and request_id not in settled:
                if request["server_label"] not in self.addresses:
                    raise InvalidRequest(f"`{param}` approves a call to a server that is not in `tools`.", param)
                yield ApprovedCall(request_id, request["server_label"], request["name"], request["arguments"])
            settled.add(request_id)

    def _mcp(self, entry: dict[str, Any], location: Location) -> dict[str, Any]:
        path = field_path(location)
        for key in ("connector_id", "tunnel_id"):
            if entry.get(key) is not None:
                raise InvalidRequest(f"`{path}.{key}` is not supported.", f"{path}.{key}")
        given = validated(_Mcp, entry, under=location)
        label, approval, headers = given.server_label, given.require_approval, given.headers
        if label in self.by_label:
            raise InvalidRequest(f"Two tools have the `server_label` {label!r}.", f"{path}.server_label")
        if token := given.authorization:
            bearer = {"authorization": token if " " in token.strip() else f"Bearer {token.strip()}"}
            headers = headers | validated(_Authorized, {"headers": bearer}, under=location).headers
        server, self.addresses[label] = self._registry.find(label, given.server_url, headers, path)
        self.by_label[label] = ToolSource(
            kind="mcp",
            label=label,
            param=path,
            server=server,
            description=given.server_description,
            allowed=given.allowed_tools.neutral(),
            always=approval.always.neutral() if approval.always else None,
            never=approval.never.neutral() if approval.never else None,
        )
        url = split_url(given.server_url) if given.server_url else None
        asked = entry.get("require_approval") or "always"
        return {
            "type": "mcp",
            "server_label": label,
            "server_url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}" if url else None,
            "server_description": given.server_description or None,
            "allowed_tools": given.allowed_tools.model_dump(exclude_none=True) or None,
            "require_approval": asked if isinstance(asked, str) else approval.model_dump(exclude_none=True),
        }


def _label(kind: BuiltIn) -> str:
    """Returns a built-in tool's label. It has a space, so it cannot clash with a client's `server_label`."""
    return f"built-in {kind}"
