"""Choosing what to constrain, and checking that xgrammar can."""

import json
import logging
import re
from functools import lru_cache
from typing import Any

import xgrammar

from deployments.contracts import request
from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.families.calls import BareArguments, TaggedArguments
from deployments.generate.grammar.channels import channels_grammar
from deployments.generate.grammar.formats import Format, either, json_value, regex, text
from deployments.generate.grammar.inline import InlineGrammar
from deployments.model.loading import Model

logger = logging.getLogger("ray.serve")

_ANY_OBJECT = {"type": "object"}


def _tag(form: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": form})


@lru_cache(maxsize=512)  # An agent sends the same schemas with every turn.
def _fault(tag: str) -> str | None:
    try:
        xgrammar.Grammar.from_structural_tag(tag)
    except Exception as error:  # It raises several unrelated classes.
        return re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300]
    return None


def _answer(form: request.Format) -> Format:
    match form.kind:
        case "json_schema":
            return json_value(form.value)
        case "regex":
            return regex(form.value)
        case "choice":
            return either(*map(text, form.value))
        case "grammar":
            return {"type": "grammar", "grammar": form.value, "syntax": "ebnf" if "::=" in form.value else "lark"}
        case "structural_tag":
            return dict(form.value)


def _reordered(schema: Any, order: str) -> Any:
    """A grammar takes properties only in its schema's order, which must be the one that the model was shown."""
    if isinstance(schema, list):
        return [_reordered(item, order) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: value if key in ("const", "enum") else _reordered(value, order) for key, value in schema.items()}
    if isinstance(properties := result.get("properties"), dict):
        first = schema.get("required") if order == "required_first" else None
        names = sorted(properties, key=lambda name: (isinstance(first, list) and name not in first, name))
        result["properties"] = {name: properties[name] for name in names}
    return result


def _arguments(model: Model, tool: request.Tool, param: str) -> Format:
    form = model.calls.arguments
    style = form.style if isinstance(form, TaggedArguments) else "gemma" if isinstance(form, BareArguments) else "json"
    schema = _ANY_OBJECT | tool.parameters
    if model.family.property_order != "declared":
        schema = _reordered(schema, model.family.property_order)
    fault = _fault(_tag(json_value(schema, style))) if schema["type"] == "object" else "its type is not object"
    if fault is None:
        return json_value(schema, style)
    if tool.strict:
        raise InvalidRequest(f"`{param}` is strict, but its schema cannot be compiled: {fault}", param)
    logger.info("The arguments of the tool %r are held only to be an object: %r", tool.name, fault)
    return json_value(_ANY_OBJECT, style)


def build_grammar(model: Model, prompt: Prompt) -> str:
    """A structural tag. This can take long, and releases the interpreter lock, so call it in a thread."""
    shape = prompt.shape
    answer = None
    if shape.format is not None:
        answer = _answer(shape.format)
        if fault := _fault(_tag(answer)):
            what = shape.format.kind.replace("_", " ")
            raise InvalidRequest(
                f"The {what} in `{shape.format.param}` cannot be compiled: {fault}", shape.format.param
            )
    callable_names = {tool.name for tool in shape.callable(prompt.tools)}
    arguments = {
        tool.name: _arguments(
            model, tool if model.spec.constrain_tools else request.Tool(tool.name, "", {}), f"tools[{index}]"
        )
        for index, tool in enumerate(prompt.tools)
        if tool.name in callable_names
    }
    if model.family.layout == "channels" and prompt.start != "raw":
        return _tag(channels_grammar(model, prompt, arguments, answer))
    return _tag(InlineGrammar(model, prompt).build(arguments if prompt.tools else None, answer))
