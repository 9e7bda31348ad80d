"""Rendering a conversation to guarded prompt text."""

from typing import Any

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Conversation, Message, Tool
from deployments.model.loading import Model
from deployments.preprocess.abilities import Abilities, find_abilities
from deployments.preprocess.guard import Guard
from deployments.preprocess.messages import fit_messages, template_message
from deployments.preprocess.template import Template

_CUT = "\udbfe"
"""Marks where an open turn ends. Like the guard, it is in no client's text."""
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def _template_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _with_both_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """Templates know the thinking switch by one of two names, and clients use either."""
    given = [variables[name] for name in _THINKING_SWITCHES if isinstance(variables.get(name), bool)]
    return dict.fromkeys(_THINKING_SWITCHES, given[0]) | variables if given else variables


class ChatRenderer:
    def __init__(self, model: Model) -> None:
        self._name = model.spec.name
        variables = model.named_tokens | _with_both_switches(model.spec.chat_template_kwargs)
        self._templates: dict[str, tuple[Template, Abilities]] = {}
        for name in model.templates.keys() & {"default", "tool_use"}:
            template = Template(model.templates[name], variables)
            self._templates[name] = template, find_abilities(template, needs_tools=name == "tool_use")

        added = model.tokenizer.added
        special = [spelling for spelling, token_id in added.items() if token_id in model.tokenizer.special_ids]
        markers = [] if model.spec.trust_markers else [m for m in model.family.all_markers if m in added]
        self._guard = Guard(special)
        self._stranger_guard = Guard(special + markers)

    def render(self, conversation: Conversation) -> str:
        template, abilities = self._choose(conversation)
        tools = self._guard.value([_template_tool(tool) for tool in conversation.tools])
        # Strangers' text is guarded before messages are rewritten, which adds markers of our own to it.
        messages = fit_messages([self._guard_stranger(m) for m in conversation.messages], tools, abilities)
        entries = [self._guard.value(template_message(message, abilities)) for message in messages]
        if conversation.ending == "open_turn":
            entries[-1]["content"] += _CUT + " "
        text = template.render(
            self._variables(conversation)
            | {
                "messages": entries,
                "tools": tools if tools and abilities.tools else None,
                "add_generation_prompt": conversation.ending == "new_turn",
            }
        )
        return _cut_open(text) if conversation.ending == "open_turn" else text

    def _choose(self, conversation: Conversation) -> tuple[Template, Abilities]:
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequest(
                f"The model {self._name!r} has no chat template. Send it plain prompts, or set its `chat_template`.",
                "messages",
            )
        return self._templates[name]

    def _guard_stranger(self, message: Message) -> Message:
        if message.role not in ("user", "tool"):
            return message
        guard = self._stranger_guard.value
        return replace(message, content=guard(message.content), name=guard(message.name))

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if (effort := conversation.reasoning_effort) is not None:
            variables = dict.fromkeys(_THINKING_SWITCHES, effort != "none") | {"reasoning_effort": effort}
        return variables | _with_both_switches(self._guard.value(conversation.template_kwargs))


def _cut_open(text: str) -> str:
    before, cut, after = text.partition(_CUT)
    if not cut:
        raise InvalidRequest("The chat template leaves out the last message, so it cannot be continued.", "messages")
    # A template that trimmed the space after the mark would have trimmed the message's own too.
    return before if after.startswith(" ") else before.rstrip()
