"""The field `text`, which says what form the answer must have."""

from typing import Literal

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Format
from serve_app.api.common.openai.formats import ANY_OBJECT
from serve_app.http.body import Schema
from serve_app.settings.validation import Lenient


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = False

    def neutral(self) -> Format | None:
        if self.type != "json_schema":
            return None if self.type == "text" else Format("json_schema", ANY_OBJECT, "text.format")
        if self.schema_ is None:
            raise InvalidRequest("`text.format.schema` is required.", "text.format.schema")
        return Format("json_schema", self.schema_, "text.format", self.name)


class TextOptions(Lenient):
    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Literal["low", "medium", "high"] = "medium"
