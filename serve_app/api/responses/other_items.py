"""Input items that are kept as they were sent: calls of OpenAI's own tools, settings, and other servers' items."""

from typing import Any

from pydantic import ConfigDict, Field, model_validator

from deployments.contracts.json_text import check_depth
from serve_app.api.common.content import foreign_text, part_text, parts_of
from serve_app.api.common.field_types import Effort
from serve_app.api.responses import client_tools
from serve_app.api.responses.text_format import TextOptions
from serve_app.http.body import MAX_TOOLS, JsonObject
from serve_app.settings.validation import Lenient
from serve_app.store.records import Item

NOTES = ("current_time_reminder", "reasoning_deadline")
"""What another server told its model."""
_FOREIGN_ENDINGS = ("_call", "_output", "program", *NOTES)
_FERNET = "gAAAA"


class _Kept(Lenient):
    model_config = ConfigDict(extra="allow")
    id: str | None = None
    call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_too_deep(cls, data: Any) -> Any:
        check_depth(data)
        return data


class _LocalShellOutput(_Kept):
    @model_validator(mode="before")
    @classmethod
    def _call_id(cls, data: Any) -> Any:
        """The SDK's type has the call's id in `id`."""
        return data | {"call_id": data.get("call_id") or data.get("id")}


class _WithTools(_Kept):
    tools: list[JsonObject] = Field(default_factory=list, max_length=MAX_TOOLS)


class _Entry(Lenient):
    definition: JsonObject | None = None
    reference: JsonObject | None = None


class _ToolUpdate(Lenient):
    replace: list[_Entry] | None = Field(None, max_length=MAX_TOOLS)
    add: list[_Entry] | None = Field(None, max_length=MAX_TOOLS)
    remove: list[JsonObject] | None = Field(None, max_length=MAX_TOOLS)


class ReasoningUpdate(Lenient):
    effort: Effort | None = None
    experimental: dict[str, None] | None = Field(default=None, exclude=True)
    """None of its options is supported."""


class _ConfigurationUpdate(Lenient):
    id: str | None = None
    reasoning: ReasoningUpdate | None = None
    text: TextOptions | None = None
    tools: _ToolUpdate | None = None


class _Compaction(Lenient):
    id: str | None = None
    encrypted_content: str = ""


class _AgentMessage(_Kept):
    author: str = "another agent"
    content: list[Any] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _text_parts(cls, data: Any) -> Any:
        texts = map(_agent_text, parts_of(data.get("content") or []))
        return data | {"content": [{"type": "input_text", "text": text} for text in texts]}


def _agent_text(part: Any) -> str:
    """Codex puts a model's message into `encrypted_content`. Only OpenAI's server has really encrypted it."""
    if isinstance(part, dict) and isinstance(text := part.get("encrypted_content"), str):
        return "[This part was encrypted by another server.]" if text.startswith(_FERNET) else text
    return part_text(part)


SCHEMAS: dict[str, type[Lenient]] = {
    **dict.fromkeys((*client_tools.CALLS, *client_tools.OUTPUTS, "compaction_trigger"), _Kept),
    **dict.fromkeys(("compaction", "compaction_summary", "context_compaction"), _Compaction),
    "local_shell_call_output": _LocalShellOutput,
    "tool_search_output": _WithTools,
    "additional_tools": _WithTools,
    "configuration_update": _ConfigurationUpdate,
    "agent_message": _AgentMessage,
}


def schema_of(kind: str) -> type[Lenient] | None:
    return SCHEMAS.get(kind) or (_Kept if kind.endswith(_FOREIGN_ENDINGS) and len(kind) <= 64 else None)


def text_of(item: Item) -> str | None:
    """What the model reads of such an item, which for a call is its arguments. None if it reads nothing."""
    if (kind := item["type"]) in client_tools.CALLS:
        return client_tools.arguments_of(item)
    if kind in client_tools.OUTPUTS:
        return client_tools.result_of(item)
    if kind == "agent_message":
        return "\n".join([f"Message from {item['author']}:", *(part["text"] for part in item["content"])])
    return None if kind in SCHEMAS else foreign_text(item)
