"""Chat's tools."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from deployments.contracts.request import Tool
from serve_app.api.common.calls import schema_or_empty
from serve_app.api.common.raw_input import MAX_GRAMMAR_CHARACTERS, custom_tool
from serve_app.http.body import MAX_TOOLS, Schema, validated
from serve_app.http.elements import ElementReader, elements_of
from serve_app.settings.validation import Lenient


class Function(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False

    def neutral(self, param: str | None = None) -> Tool:
        return Tool(self.name, self.description, schema_or_empty(self.parameters), self.strict, param)


class ChatTool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class _Grammar(Lenient):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", max_length=MAX_GRAMMAR_CHARACTERS)


class _InputFormat(Lenient):
    grammar: _Grammar = _Grammar()


class _Custom(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    format: _InputFormat = _InputFormat()


class ChatCustomTool(Lenient):
    type: Literal["custom"]
    custom: _Custom


class Declared(NamedTuple):
    tool: Tool
    is_custom: bool = False


def _declared(given: Any, index: int) -> Declared:
    if not isinstance(given, dict) or given.get("type") != "custom":
        return Declared(validated(ChatTool, given, under=("tools", index)).function.neutral())
    custom = validated(ChatCustomTool, given, under=("tools", index)).custom
    grammar = custom.format.grammar
    return Declared(custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition), is_custom=True)


_READER = ElementReader("tools", _declared, cache_name="tools")

Tools = Annotated[
    list[Declared], elements_of(ChatTool | ChatCustomTool), Field(max_length=MAX_TOOLS), AfterValidator(_READER.read)
]
