"""A request's tools and `tool_choice`. The model sees every tool as a plain function."""

from typing import Annotated, Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace
from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Tool
from serve_app.api.common.calls import check_choice, schema_or_empty
from serve_app.api.responses import raw_input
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
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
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


class _Grammar(Lenient):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(Lenient):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: _Grammar = Field(default_factory=_Grammar)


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


class _Declared(Struct):
    """One entry of `tools`."""

    tools: list[tuple[Tool, ClientTool]] = []
    echo: bytes = b""
    """Its JSON in the response object. Empty if it is not in effect."""
    is_for_server: bool = False
    """Such an entry may hold credentials, so nothing of it is cached."""


def _too_many() -> InvalidRequest:
    return InvalidRequest(f"`tools` has more than the limit of {MAX_TOOLS} tools.", "tools")


def _declared(entry: Any, index: int) -> _Declared:
    location: Location = ("tools", index)
    if not isinstance(entry, dict):
        raise InvalidRequest(f"`{field_path(location)}` must be an object.", field_path(location))
    kind = str(entry.get("type") or "function")
    if kind == "mcp" or built_in(kind):
        return _Declared(is_for_server=True)
    if kind.startswith(_HOSTED):
        return _Declared()
    if kind != "namespace":
        tool, client_tool, echo = _client_tool(entry, location)
        return _Declared([(tool, client_tool)], encode_json(echo))
    group = validated(_Namespace, entry, under=location)
    if len(group.tools) > MAX_TOOLS:
        raise _too_many()
    members = [_client_tool(tool, (*location, "tools", place), group.name) for place, tool in enumerate(group.tools)]
    if group.description and members:
        first, about = members[0][0], f"About all tools named {flat_name(group.name, '*')}: {group.description}"
        first.description = f"{about}\n\n{first.description}".rstrip()
    echo = group.model_dump() | {"tools": [member[2] for member in members]}
    return _Declared([member[:2] for member in members], encode_json(echo))


def _client_tool(
    entry: dict[str, Any], location: Location, namespace: str | None = None
) -> tuple[Tool, ClientTool, dict[str, Any]]:
    """Returns the tool as the model sees it, as the client knows it, and as the response object shows it."""
    path, kind = field_path(location), entry.get("type") or "function"
    declared: _FunctionTool | _CustomTool
    if kind == "function":
        declared = validated(_FunctionTool, entry, under=location)
        tool = Tool("", declared.description or "", schema_or_empty(declared.parameters), declared.strict, path)
        echo = declared.model_dump()
    elif kind == "custom":
        declared = validated(_CustomTool, entry, under=location)
        tool = Tool("", declared.description or "", raw_input.PARAMETERS, param=path)
        echo = declared.model_dump()
        if (form := declared.format).type == "grammar":
            tool.description += f"\n\n`input` must follow this {form.syntax} grammar:\n{form.definition}"
        else:
            echo["format"] = {"type": "text"}
    else:
        raise InvalidRequest(f"`{path}` has the type {str(kind)[:50]!r}, which is not supported.", f"{path}.type")
    tool.name = flat_name(namespace, declared.name)
    return tool, ClientTool(declared.type, declared.name, namespace), echo


_READER = ElementReader("tools", _declared, cache_name="tools", by_position=True)


class Toolset:
    def __init__(self, given: list[Any], registry: ServerRegistry) -> None:
        self.sources = ToolSources(registry)
        self.picks: list[ToolSelector] = []
        """The server's tools that `tool_choice` names."""
        self.tools: list[Tool] = []
        """Other requests may share them, so nothing may change them."""
        self.client_tools: dict[str, ClientTool] = {}
        """By the name that the model sees."""
        echoes = []
        for index, declared in enumerate(_READER.read(given)):
            for tool, client_tool in declared.tools:
                self._add(tool, client_tool)
            if declared.echo:
                echoes.append(declared.echo)
            elif declared.is_for_server:
                echo = self.sources.add(parsed(given[index], "tools", index), ("tools", index))
                echoes += [encode_json(echo)] if echo else []
        self.echo = Raw(b"[%b]" % b",".join(echoes))
        """The tools in effect, for the response object. They are encoded already, because several events hold them."""

    def _add(self, tool: Tool, client_tool: ClientTool) -> None:
        if self.client_tools.setdefault(tool.name, client_tool) != client_tool:
            message = f"`{tool.param}` and another tool would both be named {tool.name[:100]!r}."
            raise InvalidRequest(message, tool.param)
        if len(self.tools) == MAX_TOOLS:
            raise _too_many()
        self.tools.append(tool)

    def choose(self, given: Any) -> tuple[Constraints, Any]:
        """Returns the constraints that a `tool_choice` asks for, and its form for the response object."""
        if given in ("auto", "none", "required"):
            constraints, echo = Constraints(tool_choice=given), given
        elif not isinstance(given, dict):
            raise InvalidRequest("`tool_choice` must be 'auto', 'none', 'required' or an object.", "tool_choice")
        elif given.get("type") == "allowed_tools":
            allowed = validated(_AllowedTools, given, under=("tool_choice",))
            own = [tool for tool in allowed.tools if not self._pick(tool) and not tool.type.startswith(_HOSTED)]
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
