"""Reading input items into the one form in which they are stored, listed and rendered."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, field_validator

from deployments.contracts.errors import InvalidRequest
from serve_app.access.sealing import UNOPENED, Sealer, is_sealed
from serve_app.api.common.calls import Arguments
from serve_app.api.common.content import may_have_notice, open_question, part_text, parts_of, refuse_other_media
from serve_app.api.responses import other_items, server_items
from serve_app.api.responses.history import for_cache, role_of
from serve_app.api.responses.media import input_parts
from serve_app.api.responses.tool_updates import check_tools
from serve_app.http.body import validated
from serve_app.http.elements import ElementReader, parsed
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient, field_path
from serve_app.store.records import Item

Name = Annotated[str, Field(min_length=1)]


def _as_text_parts(content: Any, kind: str) -> list[Item]:
    extra: Item = {"annotations": []} if kind == "output_text" else {}
    return [{"type": kind, "text": part_text(part), **extra} for part in parts_of(content)]


class _Item(Lenient):
    id: str | None = None
    status: Annotated[str, BeforeValidator(lambda given: given if given == "incomplete" else "completed")] = "completed"


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Any] = Field(None, validate_default=True)

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any, info: ValidationInfo) -> list[Item]:
        if info.data.get("role") == "assistant":
            return _as_text_parts([] if content is None else content, "output_text")
        return input_parts(content) if info.data.get("role") == "user" else _as_text_parts(content, "input_text")


class _Text(Lenient):
    text: str = ""


class _Reasoning(_Item):
    summary: list[_Text] = Field(default_factory=list)
    content: list[_Text] = Field(default_factory=list)
    encrypted_content: str = ""


class _ClientCall(_Item):
    call_id: Name
    name: Name
    namespace: str | None = None


class _FunctionCall(_ClientCall):
    arguments: Arguments = "{}"


class _CustomCall(_ClientCall):
    input: str = ""


def _result(output: Any) -> Any:
    return output if isinstance(output, str) else input_parts(output)


class _CallOutput(_Item):
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Annotated[Any, PlainValidator(_result)] = ""


class _Reference(Lenient):
    id: Name


_SCHEMAS: dict[str, type[Lenient]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "item_reference": _Reference,
    **server_items.SCHEMAS,
}


class ItemReader:
    """Reads the items in one field of a request."""

    def __init__(self, settings: Settings, sealer: Sealer, field: str) -> None:
        self._settings = settings
        self._sealer = sealer
        self._field = field
        self._elements: ElementReader[Item] = ElementReader(
            field, lambda entry, index: for_cache(self._item(entry, (field, index)))
        )

    def read(self, given: list[Any]) -> list[Item]:
        """Validates input items. An entry that only names a stored item is returned as an `item_reference`.

        Other requests may share the items, so nothing may change them.
        """
        items = self._elements.read(given)
        place = self.question(items)
        if place is not None and may_have_notice(part.get("text", "") for part in items[place]["content"]):
            refuse_other_media(parsed(given[place], self._field, place)["content"], f"{self._field}[{place}].content")
        return items

    def question(self, items: list[Item]) -> int | None:
        """The place of the message whose media is refused if it cannot be shown."""
        place = open_question((place, role_of(items[place])) for place in reversed(range(len(items))))
        return None if self._settings.replace_media or place is None or items[place]["type"] != "message" else place

    def _item(self, entry: Any, location: tuple[str, int]) -> Item:
        path = field_path(location)
        if not isinstance(entry, dict):
            raise InvalidRequest(f"`{path}` must be an object.", path)
        is_bare_id = entry.get("id") is not None and entry.get("role") is None and entry.get("content") is None
        kind = str(entry.get("type") or ("item_reference" if is_bare_id else "message"))
        if (schema := _SCHEMAS.get(kind) or other_items.schema_of(kind)) is None:
            raise InvalidRequest(f"`{path}` has the type {kind[:50]!r}, which is not supported.", f"{path}.type")
        item = validated(schema, entry, under=location)
        if isinstance(item, _Reasoning):
            return self._reasoning(item, path)
        kind = "compaction" if schema is other_items.SCHEMAS["compaction"] else kind  # Codex has other names for it.
        check_tools(read := {"type": kind, **item.model_dump(exclude_none=True, by_alias=True)}, location)
        return read

    def _reasoning(self, item: _Reasoning, path: str) -> Item:
        texts = [part.text for part in item.content if part.text]
        if not texts and is_sealed(item.encrypted_content):
            if (text := self._sealer.open(item.encrypted_content)) is None:
                param = f"{path}.encrypted_content"
                raise InvalidRequest(f"`{param}` {UNOPENED}.", param)
            texts = [text]
        if item.id and not (texts or item.summary or item.encrypted_content):
            return {"type": "item_reference", "id": item.id, "is_reasoning": True}
        return {
            "type": "reasoning",
            **item.model_dump(include={"id", "status"}, exclude_none=True),
            "summary": [{"type": "summary_text", "text": part.text} for part in item.summary],
            "content": [{"type": "reasoning_text", "text": text} for text in texts],
        }


def as_history(item: Item) -> Item:
    """Returns an output item without the fields that no later turn reads."""
    if item["type"] == "message":
        return item | {"content": [{k: v for k, v in part.items() if k != "logprobs"} for part in item["content"]]}
    if item["type"] != "reasoning":
        return item
    return {key: value for key, value in item.items() if key != "encrypted_content"}
