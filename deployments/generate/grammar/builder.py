"""Builds a prompt's grammar, after checking that xgrammar can compile each schema that the client sent."""

import json
import logging
import time
from typing import Any

from deployments.contracts import request
from deployments.contracts.errors import InvalidRequest, Unavailable
from deployments.contracts.prompt import Prompt
from deployments.families.calls import Arguments, BareArguments, PythonArguments, TaggedArguments
from deployments.generate.grammar.arguments import arguments_grammar, is_cheap_to_lay_out, raw_text_grammar
from deployments.generate.grammar.channels import channels_grammar
from deployments.generate.grammar.formats import Format, MarkerFormats, either, json_value, regex, text
from deployments.generate.grammar.inline import InlineGrammar
from deployments.generate.grammar.merging import types_of
from deployments.generate.grammar.messages import messages_grammar
from deployments.generate.grammar.patterns import Unreadable, lark_in_json, whole_in_json
from deployments.generate.grammar.probe import probe
from deployments.generate.grammar.schemas import SchemaAdapter
from deployments.model.loading import Model

logger = logging.getLogger("ray.serve")

_ALL_PROBES_TIMEOUT_S = 120
_OVERLOADED = "The model is overloaded with new schemas."
_ANY_OBJECT = {"type": "object"}


def _tag(form: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": form})


def _fault(model: Model, form: Format, param: str, deadline: float, schema: Any = None) -> str | None:
    try:
        if time.monotonic() > deadline:
            raise TimeoutError
        return probe.fault(_tag(form), model.vocabulary, json.dumps(schema) if schema else None)
    except TimeoutError:  # Even a tool that is not strict is refused, because a request may have many slow ones.
        raise InvalidRequest(f"`{param}` cannot be compiled: it takes too long or too much memory.", param) from None
    except BlockingIOError:
        raise Unavailable(_OVERLOADED) from None


def _answer(form: request.Format) -> Format:
    match form.kind:
        case "json_schema":
            return json_value(SchemaAdapter("strict").adapt(form.value))
        case "regex":
            return regex(form.value)
        case "choice":
            return either(*map(text, form.value))
        case "grammar":
            return {"type": "grammar", "grammar": form.value, "syntax": "ebnf" if "::=" in form.value else "lark"}
        case "structural_tag":
            return dict(form.value)


def _style(form: Arguments) -> str | None:
    """xgrammar's name for a form of arguments, if it has one."""
    match form:
        case TaggedArguments():
            return form.style
        case BareArguments():
            return "gemma" if form == BareArguments('<|"|>') else None
        case PythonArguments():
            return None
    return "json"


def _raw_text(model: Model, grammar: Any, param: str, deadline: float) -> Format | None:
    """The arguments of a custom tool that has a grammar, or None if that cannot be enforced."""
    form = model.calls.arguments
    if not isinstance(grammar, dict) or not isinstance(definition := grammar.get("definition"), str):
        return None
    is_lark, is_json = grammar.get("syntax") == "lark", _style(form) == "json"
    try:
        definition = (lark_in_json if is_lark else whole_in_json)(definition) if is_json else definition
    except Unreadable:
        return None
    content = {"type": "grammar", "grammar": definition, "syntax": "lark"} if is_lark else regex(definition)
    value = raw_text_grammar(model.calls, MarkerFormats(model.control_tokens), content)
    return None if isinstance(form, PythonArguments) or _fault(model, value, param, deadline) else value


def _arguments(model: Model, tool: request.Tool, is_forced: bool, param: str, deadline: float) -> Format:
    if request.RAW_GRAMMAR in tool.parameters:
        if raw := _raw_text(model, tool.parameters[request.RAW_GRAMMAR], param, deadline):
            return raw
        logger.info("The grammar of the tool %r is not enforced.", tool.name)
    style = _style(model.calls.arguments)
    is_json = style == "json" or isinstance(model.calls.arguments, PythonArguments)
    adapter = SchemaAdapter(
        "strict" if tool.strict else "forced" if is_forced else "loose", is_json, model.property_order
    )
    schema, is_loose = adapter.arguments(tool.parameters), adapter.strictness == "loose"

    def formatted(schema: dict[str, Any]) -> Format:
        # Outside JSON, xgrammar takes only an identifier for a key that the schema does not list.
        needs_own = is_loose or (style != "json" and adapter.has_free_keys)
        if style is None or (needs_own and is_cheap_to_lay_out(schema)):
            return arguments_grammar(model.calls, MarkerFormats(model.control_tokens), schema, is_loose)
        return json_value(schema, style) | {"any_order": is_loose}

    fault = None if "object" in (types_of(tool.parameters) or ["object"]) else "its type is not object"
    if style in (None, "gemma"):  # Baton's own grammar is built only from a schema that xgrammar finds sound.
        fault = fault or _fault(model, json_value(schema), param, deadline)
    if not fault and (fault := _fault(model, value := formatted(schema), param, deadline, schema)) is None:
        return value
    if tool.strict:
        raise InvalidRequest(f"`{param}` is strict, but its schema cannot be compiled: {fault}", param)
    logger.info("The arguments of the tool %r are held only to be an object: %r", tool.name, fault)
    return formatted(_ANY_OBJECT)


def build_grammar(model: Model, prompt: Prompt) -> str:
    """Return the structural tag for the whole reply. This can take seconds, so call it in a thread."""
    constraints, deadline = prompt.constraints, time.monotonic() + _ALL_PROBES_TIMEOUT_S
    answer = None
    if constraints.format is not None:
        answer = _answer(constraints.format)
        if fault := _fault(model, answer, constraints.format.param, deadline):
            what = constraints.format.kind.replace("_", " ")
            raise InvalidRequest(
                f"The {what} in `{constraints.format.param}` cannot be compiled: {fault}", constraints.format.param
            )
    callable_names = {tool.name for tool in constraints.callable(prompt.tools)}
    arguments = {
        tool.name: _arguments(
            model,
            tool if model.spec.constrain_tools else request.Tool(tool.name, "", {}),
            constraints.must_call,
            tool.param or f"tools[{index}]",
            deadline,
        )
        for index, tool in enumerate(prompt.tools)
        if tool.name in callable_names
    }
    if model.family.layout == "channels" and prompt.start != "raw":
        return _tag(channels_grammar(model, prompt, arguments, answer))
    if model.family.layout == "messages" and prompt.start != "raw":
        return _tag(messages_grammar(model, prompt, arguments, answer))
    return _tag(InlineGrammar(model, prompt).build(arguments if prompt.tools else None, answer))


def check_grammar(grammar: str) -> None:
    """Have xgrammar parse a whole grammar, for an engine that never gives it to xgrammar itself. This blocks."""
    try:
        fault = probe.fault(grammar, None)
    except TimeoutError:
        fault = "it takes too long or too much memory."
    except BlockingIOError:
        raise Unavailable(_OVERLOADED) from None
    if fault:
        raise InvalidRequest(f"The reply's grammar cannot be compiled: {fault}")
