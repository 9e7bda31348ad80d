"""Builds a prompt's grammar, after checking that xgrammar can compile each schema that the client sent."""

import json
import logging
import time
from typing import Any

from deployments.contracts import request
from deployments.contracts.errors import InvalidRequest, Unavailable
from deployments.contracts.prompt import Prompt
from deployments.families.calls import Arguments, BareArguments, PythonArguments, TaggedArguments
from deployments.generate.grammar.arguments import arguments_grammar
from deployments.generate.grammar.channels import channels_grammar
from deployments.generate.grammar.formats import Format, MarkerFormats, either, json_value, regex, text
from deployments.generate.grammar.inline import InlineGrammar
from deployments.generate.grammar.messages import messages_grammar
from deployments.generate.grammar.probe import probe
from deployments.generate.grammar.schemas import SchemaAdapter
from deployments.model.loading import Model

logger = logging.getLogger("ray.serve")

_ALL_PROBES_TIMEOUT_S = 120
_OVERLOADED = "The model is overloaded with new schemas."
_ANY_OBJECT = {"type": "object"}


def _tag(form: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": form})


def _fault(model: Model, form: Format, param: str, deadline: float) -> str | None:
    try:
        if time.monotonic() > deadline:
            raise TimeoutError
        return probe.fault(_tag(form), model.vocabulary)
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


def _arguments(model: Model, tool: request.Tool, is_forced: bool, param: str, deadline: float) -> Format:
    style = _style(model.calls.arguments)
    is_json = style == "json" or isinstance(model.calls.arguments, PythonArguments)
    adapter = SchemaAdapter(
        "strict" if tool.strict else "forced" if is_forced else "loose", is_json, model.property_order
    )
    schema, is_loose = adapter.arguments(tool.parameters), adapter.strictness == "loose"

    def formatted(schema: dict[str, Any], any_order: bool) -> Format:
        if style is None:
            return arguments_grammar(model.calls, MarkerFormats(model.control_tokens), schema, is_loose, any_order)
        return json_value(schema, style) | {"any_order": any_order}

    fault = None if tool.parameters.get("type", "object") == "object" else "its type is not object"
    if style is None:  # Baton's own grammar is built only from a schema that xgrammar finds sound.
        fault = fault or _fault(model, json_value(schema), param, deadline)
    if not fault:
        # With a fixed order of properties, a model that skips an optional one can never go back and write it. With a
        # free order, the required ones are no longer enforced. So the order is free only where nothing is guaranteed.
        value = formatted(schema, is_loose and adapter.saw_optional)
        if (fault := _fault(model, value, param, deadline)) is None:
            return value
    if tool.strict:
        raise InvalidRequest(f"`{param}` is strict, but its schema cannot be compiled: {fault}", param)
    logger.info("The arguments of the tool %r are held only to be an object: %r", tool.name, fault)
    return formatted(_ANY_OBJECT, False)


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
