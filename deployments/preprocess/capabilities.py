"""Finds out what a chat template can express by rendering sample conversations with it.

Probing, unlike a table of known templates, also gives the right answer for a template that an operator supplies.
"""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import jinja2

from deployments.contracts.errors import InvalidRequest
from deployments.model.loading import Model
from deployments.preprocess.template import Template
from deployments.preprocess.template_repairs import repaired

_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_Arguments = str | dict[str, str]
_CALL_ID = "probeid01"  # Mistral's templates insist on nine characters.


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template renders correctly. Each plain flag says that it accepts the case that the flag names."""

    system: Literal["none", "one", "leading", "anywhere"]
    """Which system messages the template renders in their place, instead of refusing, dropping or moving them."""
    system_needs_last_user: bool
    """Whether the system text is dropped unless a user message ends the conversation."""
    repeated_roles: bool
    assistant_first: bool
    no_user: bool
    result_without_call: bool
    empty_assistant: bool
    tools: bool
    whole_schemas: bool
    """Whether tools' parameters are printed as JSON, and so with all their keywords."""
    tools_need_system: bool
    """Whether tools are declared only if the conversation has a system message."""
    arguments: Literal["string", "mapping"] | None
    """The form in which the template needs the arguments of past calls, or None if it ignores past calls."""
    text_with_calls: bool
    parallel_calls: bool
    user_after_result: bool
    user_ends_tool_loop: bool
    """Whether a user message after a result makes the template drop the reasoning of the calls before it."""
    thinking_parts: bool
    """Whether past reasoning must be a part of `content`."""
    reasoning_field: str
    """The field of a message from which it otherwise takes past reasoning."""
    reasoning_text_and_calls: bool


class _TemplateProbe:
    def __init__(self, template: Template, tools: list[dict[str, Any]] | None) -> None:
        self._template = template
        self._tools = tools

    def render(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str:
        variables: dict[str, Any] = {"messages": messages, "add_generation_prompt": True}
        if tools or self._tools:
            variables["tools"] = tools or self._tools
        try:
            return self._template.render(variables)
        except InvalidRequest:
            return ""

    def keeps_order(self, *roles: str) -> bool:
        messages = [
            {"role": role, "content": f"probe{index}"} | ({"tool_call_id": _CALL_ID} if role == "tool" else {})
            for index, role in enumerate(roles)
        ]
        text = self.render(messages)
        places = [text.find(message["content"]) for message in messages]
        return -1 not in places and places == sorted(places)

    def render_call(self, arguments: _Arguments, count: int = 1, then_user: bool = False, **fields: str) -> str:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "probe"},
            {"role": "assistant", "content": "", "tool_calls": [call] * count, **fields},
            {"role": "tool", "content": "result", "tool_call_id": _CALL_ID, "name": "probe_tool"},
            *([{"role": "user", "content": "probe"}] if then_user else []),
        ]
        # Some templates write calls only in a conversation that has tools.
        return next((text for tools in (None, _TOOLS) if "probe_value" in (text := self.render(messages, tools))), "")

    def needs_thinking_parts(self) -> bool:
        def shows(**fields: Any) -> bool:
            text = self.render([{"role": "user", "content": "probe"}, {"role": "assistant", **fields}])
            return "probe_thought" in text and "'thinking'" not in text  # Some print the list as Python does.

        parts = [{"type": "thinking", "thinking": "probe_thought"}]
        return not shows(content="probe", reasoning_content="probe_thought") and shows(content=parts)

    def reasoning_field(self, arguments: _Arguments) -> str:
        def shows(**fields: str) -> bool:
            answer = [{"role": "user", "content": "probe"}, {"role": "assistant", "content": "probe", **fields}]
            return "probe_thought" in self.render(answer) + self.render_call(arguments, 1, False, **fields)

        return next((name for name in _REASONING_FIELDS if shows(**{name: "probe_thought"})), _REASONING_FIELDS[0])

    def system(self) -> Literal["none", "one", "leading", "anywhere"]:
        if not self.keeps_order("system", "user"):
            return "none"
        if not self.keeps_order("system", "system", "user"):
            return "one"
        return "anywhere" if self.keeps_order("system", "user", "assistant", "system", "user") else "leading"

    def takes_no_user(self) -> bool:
        """Some templates put the tools into the first message after the system's, whatever its role."""
        system, reply = {"role": "system", "content": "probe_system"}, {"role": "assistant", "content": "probe_reply"}
        if "probe_system" not in self.render([system, {"role": "user", "content": "probe"}]):
            return True  # The system text then becomes a user's.
        texts = [self.render([system], tools) for tools in (None, _TOOLS)]
        return all("probe_system" in text for text in texts) and "probe_reply" in self.render([system, reply], _TOOLS)

    def prints_whole_schemas(self) -> bool:
        parameters = _PARAMETERS | {"$defs": {"Probe": {"anyOf": [{"type": ["integer", "null"], "minimum": 1}]}}}
        tool = {"name": "probe_tool", "description": "A tool.", "parameters": parameters}
        messages = [{"role": "system", "content": "probe"}, {"role": "user", "content": "probe"}]
        text = "".join(self.render(messages, [{"type": "function", "function": tool}]).split())
        # One that also writes a signature may fail on a schema that it would print.
        return "".join(json.dumps(parameters).split()) in text and text.count("probe_key") == 1

    def drops_system_before_a_reply(self) -> bool:
        turns = [{"role": role, "content": f"probe_{role}"} for role in ("system", "user", "assistant")]
        text = self.render(turns)
        return "probe_system" in self.render(turns[:2]) and "probe_user" in text and "probe_system" not in text

    def arguments(self) -> Literal["string", "mapping"] | None:
        # A string is preferred where it works, because the model then sees its own spacing again.
        as_string = self.render_call('{"probe_key": "probe_value"}')
        as_mapping = self.render_call({"probe_key": "probe_value"})
        if as_string and (as_mapping in ("", as_string) or "{'probe_key'" in as_mapping):  # That is Python's `str`.
            return "string"
        return "mapping" if as_mapping else None


def probe_capabilities(template: Template, needs_tools: bool) -> TemplateCapabilities:
    """Probe a template. Set `needs_tools` for one that is only ever used with tools, and may fail without them."""
    probe = _TemplateProbe(template, _TOOLS if needs_tools else None)
    arguments = probe.arguments()
    sample: _Arguments = '["probe_value"]' if arguments == "string" else {"probe_key": "probe_value"}
    user = {"role": "user", "content": "probe"}
    with_reply = {
        text: bool(probe.render([user, {"role": "assistant", "content": text}, user])) for text in ("", "probe")
    }
    reasoning_field = probe.reasoning_field(sample)
    all_parts = probe.render_call(sample, 1, False, content="probe", **{reasoning_field: "probe"})
    with_thought = [probe.render_call(sample, 1, then, **{reasoning_field: "probe_thought"}) for then in (False, True)]
    orphans = [("tool", "assistant", "user"), ("user", "assistant", "tool", "assistant", "user"), ("user", "tool")]
    has_tools = "probe_tool" in probe.render([user], _TOOLS)
    needs_system = not has_tools and "probe_tool" in probe.render([{"role": "system", "content": ""}, user], _TOOLS)
    return TemplateCapabilities(
        system=probe.system(),
        system_needs_last_user=probe.drops_system_before_a_reply(),
        repeated_roles=probe.keeps_order("user", "user"),
        assistant_first=probe.keeps_order("assistant", "user") or not probe.keeps_order("user"),
        no_user=probe.takes_no_user(),
        result_without_call=arguments is None or all(probe.keeps_order(*roles) for roles in orphans),
        empty_assistant=with_reply[""] or not with_reply["probe"],
        tools=has_tools or needs_system,
        whole_schemas=probe.prints_whole_schemas(),
        tools_need_system=needs_system,
        arguments=arguments,
        text_with_calls=arguments is None or "probe_text" in probe.render_call(sample, content="probe_text"),
        parallel_calls=probe.render_call(sample, 2).count("probe_value") > 1,
        user_after_result=bool(probe.render_call(sample, then_user=True)),
        user_ends_tool_loop=["probe_thought" in text for text in with_thought] == [True, False],
        thinking_parts=probe.needs_thinking_parts(),
        reasoning_field=reasoning_field,
        reasoning_text_and_calls=bool(all_parts) or arguments is None,
    )


def load_template(model: Model, name: str) -> tuple[Template, TemplateCapabilities]:
    variables = model.named_tokens | model.spec.chat_template_kwargs
    return _load_template(model.templates[name], _Variables(repr(variables), variables), name == "tool_use")


@dataclass(frozen=True)
class _Variables:
    key: str
    values: dict[str, Any] = field(compare=False)


@lru_cache(8)  # Recognition tries several families on one template.
def _load_template(source: str, variables: _Variables, needs_tools: bool) -> tuple[Template, TemplateCapabilities]:
    template, user = Template(repaired(source), variables.values), [{"role": "user", "content": "probe"}]
    # Transformers passes None for no tools, and some templates expect the variable to be undefined then.
    if not needs_tools and not _TemplateProbe(template, None).render(user):
        template.no_tools = jinja2.Undefined()
    return template, probe_capabilities(template, needs_tools)


def shows_images(template: Template, capabilities: TemplateCapabilities, placeholder: str, role: str) -> bool:
    """Whether the template writes an image's placeholder in its place, in a user's message or in a tool's result."""
    parts = [{"type": "text", "text": "probe_before"}, {"type": "image"}, {"type": "text", "text": "probe_after"}]
    messages: list[dict[str, Any]] = [{"role": role, "content": parts}]
    if role == "tool":
        function = {"name": "probe_tool", "arguments": "{}" if capabilities.arguments == "string" else {}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        messages[0] |= {"tool_call_id": _CALL_ID, "name": "probe_tool"}
        messages[:0] = [
            {"role": "user", "content": "probe"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
    text = _TemplateProbe(template, _TOOLS if capabilities.tools else None).render(messages)
    return text.count(placeholder) == 1 and placeholder in text.partition("probe_before")[2].partition("probe_after")[0]
