"""OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.json_text import read_json
from deployments.contracts.request import Format
from serve_app.http.body import JsonObject, Schema
from serve_app.settings.validation import Lenient

ANY_OBJECT = {"type": "object"}

ObjectOrItsText = Annotated[Schema, BeforeValidator(lambda v: read_json(v) if isinstance(v, str) else v)]
Pattern = Annotated[str, Field(min_length=1, pattern="^[^\x00]*$")]


def _structural_tag(tag: dict[str, Any], param: str) -> Format:
    if isinstance(tag.get("format"), dict):
        return Format("structural_tag", tag["format"], param)
    structures = tag.get("structures")
    if not isinstance(structures, list) or not all(isinstance(structure, dict) for structure in structures):
        raise InvalidRequest(f"`{param}` needs a `format`, or `structures` and `triggers`.", param)
    tags = [
        {
            "begin": s.get("begin"),
            "content": {"type": "json_schema", "json_schema": s.get("schema")},
            "end": s.get("end"),
        }
        for s in structures
    ]
    return Format("structural_tag", {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}, param)


class NamedSchema(Lenient):
    name: str | None = None
    schema_: Schema = Field(default_factory=lambda: dict(ANY_OBJECT), alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    format: JsonObject | None = None
    structures: list[JsonObject] | None = None
    triggers: list[str] | None = None

    def neutral(self) -> Format | None:
        match self.type:
            case "text":
                return None
            case "json_object":
                return Format("json_schema", ANY_OBJECT, "response_format")
            case "structural_tag":
                return _structural_tag(dict(self), "response_format")
        if self.json_schema is None:
            raise InvalidRequest("`response_format.json_schema` is required.", "response_format.json_schema")
        return Format("json_schema", self.json_schema.schema_, "response_format", self.json_schema.name)


class StructuredOutputs(Lenient):
    json_: ObjectOrItsText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: list[Pattern] | None = Field(None, min_length=1)
    grammar: Pattern | None = None
    structural_tag: ObjectOrItsText | None = None
    # vLLM's xgrammar backend does not honour these per request either.
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False
    whitespace_pattern: None = None

    def neutral(self) -> Format | None:
        param = "structured_outputs"
        forms = [
            Format("json_schema", self.json_, param),
            Format("json_schema", ANY_OBJECT if self.json_object else None, param),
            Format("regex", self.regex, param),
            Format("choice", self.choice, param),
            Format("grammar", self.grammar, param),
            *([] if self.structural_tag is None else [_structural_tag(self.structural_tag, param)]),
        ]
        if len(given := [form for form in forms if form.value is not None]) > 1:
            raise InvalidRequest("`structured_outputs` takes only one kind of constraint.", param)
        return given[0] if given else None
