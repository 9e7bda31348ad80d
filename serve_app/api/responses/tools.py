"""A request's tools and `tool_choice`. The model sees every tool as a plain function."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace
from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Tool
from serve_app.api.common.calls import check_choice, schema_or_empty
from serve_app.api.common.raw_input import MAX_GRAMMAR_CHARACTERS, custom_tool
from serve_app.api.responses import client_tools
from serve_app.api.responses.sources import ToolSources, built_in
from serve_app.events import encode_json
from serve_app.http.body import MAX_TOOLS, Schema, validated
from serve_app.http.elements import ElementReader, parsed
from serve_app.settings.validation import Lenient, field_path
from serve_app.tools.records import ClientTool, ToolSelector
from serve_app.tools.registry import ServerRegistry

Name = Annotated[str, Field(min_length=1)]
Location = tuple[str | int, ...]

_HOSTED = (
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "programmatic_tool_calling",
    "video_read",
    "web_search",
)
"""OpenAI's hosted tool types. Coding agents always declare some, so one that is not served is ignored, not refused."""


class _FunctionTool(Lenient):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    defer_loading: bool = Field(False, exclude=True)


class _Grammar(Lenient):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", max_length=MAX_GRAMMAR_CHARACTERS)


class _CustomTool(Lenient):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: _Grammar = Field(default_factory=_Grammar)
    defer_loading: bool = Field(False, exclude=True)


class _Namespace(Lenient):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[dict[str, Any]]


class _ChosenTool(Lenient):
    type: Name
    name: Name | None = None
    namespace: str | None = None
    server_label: str | None = None


class _AllowedTools(Lenient):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_ChosenTool]


def flat_name(namespace: str | None, name: str) -> str:
    """Joins a namespace and a name without a dot, which several call syntaxes would misread."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Offered(NamedTuple):
    tool: Tool
    """As the model sees it."""
    client_tool: ClientTool
    is_deferred: bool = False


class Declared(Struct):
    """One entry of `tools`."""

    tools: list[Offered] = []
    echo: bytes = b""
    """Its JSON in the response object. Empty if it is not in effect."""
    is_for_server: bool = False
    """Such an entry may hold credentials, so nothing of it is cached."""
    hosted: str | None = None
    """Its type, if only a server could run it."""


def _too_many() -> InvalidRequest:
    return InvalidRequest(f"`tools` has more than the limit of {MAX_TOOLS} tools.", "tools")


def declared_tool(entry: Any, location: Location) -> Declared:
    if not isinstance(entry, dict):
        raise InvalidRequest(f"`{field_path(location)}` must be an object.", field_path(location))
    kind = str(entry.get("type") or "function")
    if kind == "mcp" or built_in(kind):
        return Declared(is_for_server=True, hosted=built_in(kind))
    if kind in client_tools.TYPES and (own := client_tools.offered(entry, location)):
        return Declared([Offered(own[0], ClientTool(own[1]["type"], kind))], encode_json(own[1]))
    if kind.startswith(_HOSTED) or kind in client_tools.TYPES:
        return Declared(hosted=kind[:50])
    if kind != "namespace":
        offered, echo = _client_tool(entry, location)
        return Declared([offered], encode_json(echo))
    group = validated(_Namespace, entry, under=location)
    if len(group.tools) > MAX_TOOLS:
        raise _too_many()
    members = [_client_tool(tool, (*location, "tools", place), group.name) for place, tool in enumerate(group.tools)]
    if group.description and members:
        first, about = members[0][0].tool, f"About all tools named {flat_name(group.name, '*')}: {group.description}"
        first.description = f"{about}\n\n{first.description}".rstrip()
    echo = group.model_dump() | {"tools": [member[1] for member in members]}
    return Declared([member[0] for member in members], encode_json(echo))


def _client_tool(
    entry: dict[str, Any], location: Location, namespace: str | None = None
) -> tuple[Offered, dict[str, Any]]:
    """Returns the tool, and its form for the response object."""
    path, kind = field_path(location), entry.get("type") or "function"
    declared: _FunctionTool | _CustomTool
    if kind == "function":
        declared = validated(_FunctionTool, entry, under=location)
        tool = Tool("", declared.description or "", schema_or_empty(declared.parameters), declared.strict, path)
        echo = declared.model_dump()
    elif kind == "custom":
        declared = validated(_CustomTool, entry, under=location)
        form, has_grammar = declared.format, declared.format.type == "grammar"
        tool = custom_tool("", declared.description or "", form.syntax, form.definition if has_grammar else "", path)
        echo = declared.model_dump() | ({} if has_grammar else {"format": {"type": "text"}})
    else:
        raise InvalidRequest(f"`{path}` has the type {str(kind)[:50]!r}, which is not supported.", f"{path}.type")
    tool.name = flat_name(namespace, declared.name)
    return Offered(tool, ClientTool(declared.type, declared.name, namespace), declared.defer_loading), echo


_READER = ElementReader(
    "tools", lambda entry, index: declared_tool(entry, ("tools", index)), cache_name="tools", by_position=True
)


class Toolset:
    def __init__(self, given: list[Any], registry: ServerRegistry) -> None:
        self.sources = ToolSources(registry)
        self.picks: list[ToolSelector] = []
        """The server's tools that `tool_choice` names."""
        self.tools: list[Tool] = []
        """Other requests may share them, so nothing may change them."""
        self.client_tools: dict[str, ClientTool] = {}
        """By the name that the model sees."""
        self.declared: list[Offered] = []
        self.unavailable: str | None = None
        """The hosted tool that `tool_choice` forces, if this server does not have it."""
        self._left_out: list[str] = []
        echoes = []
        for index, declared in enumerate(_READER.read(given)):
            self.declared += declared.tools
            echo = declared.echo
            if declared.is_for_server and (
                own := self.sources.add(parsed(given[index], "tools", index), ("tools", index))
            ):
                echo = encode_json(own)
            if echo:
                echoes.append(echo)
            elif declared.hosted:
                self._left_out.append(declared.hosted)
        # Only a search that the client runs can load a deferred tool. Without one, all are offered at once.
        defers = any(each.client_tool.kind == "tool_search" for each in self.declared)
        self.in_effect = [each for each in self.declared if not (defers and each.is_deferred)]
        self.offer(self.in_effect)
        self.echo = Raw(b"[%b]" % b",".join(echoes))
        """The tools in effect, for the response object. They are encoded already, because several events hold them."""

    def offer(self, offered: list[Offered]) -> None:
        if len(offered) > MAX_TOOLS:
            raise _too_many()
        self.tools, self.client_tools = [each.tool for each in offered], {}
        for tool, client_tool, _ in offered:
            if self.client_tools.setdefault(tool.name, client_tool) != client_tool:
                message = f"`{tool.param}` and another tool would both be named {tool.name[:100]!r}."
                raise InvalidRequest(message, tool.param)

    def _forced_in_vain(self, given: Any) -> str | None:
        if given == "required" and not (self.tools or self.sources.by_label):
            return next(iter(self._left_out), None)
        kind = str(given.get("type")) if isinstance(given, dict) else ""
        kind = built_in(kind) or ("computer" if kind.startswith("computer") else kind)
        is_served = kind in self.client_tools or self.sources.pick(kind, None, None)
        return next((own for own in self._left_out if kind and own.startswith(kind) and not is_served), None)

    def choose(self, given: Any) -> tuple[Constraints, Any]:
        """Returns the constraints that a `tool_choice` asks for, and its form for the response object."""
        if unavailable := self._forced_in_vain(given):
            self.unavailable = unavailable
            return Constraints(tool_choice="none"), "none"
        if given in ("auto", "none", "required"):
            constraints, echo = Constraints(tool_choice=given), given
        elif not isinstance(given, dict):
            raise InvalidRequest("`tool_choice` must be 'auto', 'none', 'required' or an object.", "tool_choice")
        elif given.get("type") == "allowed_tools":
            allowed = validated(_AllowedTools, given, under=("tool_choice",))
            hosted = (*_HOSTED, *self._left_out)
            own = [tool for tool in allowed.tools if not self._pick(tool) and not tool.type.startswith(hosted)]
            names = [name for tool in own for name in self._names(tool)]
            constraints, echo = (
                Constraints(tool_choice=allowed.mode, allowed_tools=names),
                allowed.model_dump(exclude_none=True),
            )
        else:
            chosen = validated(_ChosenTool, given, under=("tool_choice",))
            names = [] if self._pick(chosen) else self._names(chosen, whole_namespace=False)
            constraints, echo = (
                Constraints(tool_choice="named", allowed_tools=names),
                chosen.model_dump(exclude_none=True),
            )
            echo["type"] = (
                "web_search_preview" if built_in(chosen.type) == "web_search" else chosen.type
            )  # As the SDK has it.
        may_use_server = bool(self.picks if constraints.allowed_tools is not None else self.sources.by_label)
        check_choice(
            replace(constraints, tool_choice="auto") if may_use_server else constraints, list(self.client_tools)
        )
        return constraints, echo

    def _pick(self, chosen: _ChosenTool) -> bool:
        is_server = chosen.type == "mcp" or built_in(chosen.type)
        if pick := self.sources.pick(chosen.type, chosen.server_label, chosen.name) if is_server else None:
            self.picks.append(pick)
        elif chosen.type == "mcp":
            raise InvalidRequest("`tool_choice` needs the `server_label` of an `mcp` tool in `tools`.", "tool_choice")
        return pick is not None

    def _names(self, chosen: _ChosenTool, whole_namespace: bool = True) -> list[str]:
        if chosen.type in client_tools.TYPES:
            return [chosen.type]
        is_group = whole_namespace and chosen.type == "namespace"
        if not is_group and chosen.type not in ("function", "custom"):
            raise InvalidRequest(f"`tool_choice` asks for {chosen.type[:50]!r}, which is not served.", "tool_choice")
        if chosen.name is None:
            raise InvalidRequest("`tool_choice` needs the tool's `name`.", "tool_choice")
        if is_group:
            return [
                name for name, client_tool in self.client_tools.items() if client_tool.namespace == chosen.name
            ] or [chosen.name]
        name = flat_name(chosen.namespace, chosen.name)
        # The SDK's `tool_choice` has no namespace field, so a bare name is accepted if only one tool has it.
        alike = [flat for flat, client_tool in self.client_tools.items() if client_tool.name == name]
        return alike if name not in self.client_tools and len(alike) == 1 else [name]
