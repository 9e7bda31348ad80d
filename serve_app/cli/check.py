"""`baton check` prints what was recognised in a model, and tests that the parser reads the template's tool call."""

import argparse
import json

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.request import Message, Tool, ToolCall
from deployments.generate.stop_tokens import end_token_sources
from deployments.model.files import small_files
from deployments.model.loading import Model
from deployments.model.templates import template_file
from serve_app.cli.render import named_model
from serve_app.cli.round_trip import round_trip

_PROPERTIES = {"days": {"type": "integer"}, "port": {"type": "string"}}
_TOOL = Tool("get_tide", "Tide times.", {"type": "object", "properties": _PROPERTIES, "required": ["days", "port"]})
_ARGUMENTS = {"days": 2, "port": "Tromsø 007"}


def _family_source(model: Model, options: argparse.Namespace) -> str:
    if options.family:
        return "set by --family"
    if model.family.clues and all(clue in model.template_text for clue in model.family.clues):
        return "from the chat template"
    return "from model_type in config.json" if model.family.model_types else "since no other was recognised"


def _template_source(model: Model) -> str:
    if model.spec.chat_template:
        return "set by --chat-template"
    if library := model.family.library:
        return f"none is used: the {library.name} library renders"
    return template_file(small_files(model.spec.tokenizer)) or "none"


def _call_problem(model: Model) -> str | None:
    turn = Message(
        "assistant", "", tool_calls=[ToolCall("abc123XYZ", _TOOL.name, json.dumps(_ARGUMENTS, ensure_ascii=False))]
    )
    try:
        trip = round_trip(model, turn, [_TOOL])
    except InvalidRequest as error:
        return error.message
    print(f"call       {model.tokenizer.decode(trip.token_ids)!r}")
    calls = [(call.name, call.arguments) for call in trip.parsed.tool_calls]
    try:
        is_same = [(name, json.loads(arguments)) for name, arguments in calls] == [(_TOOL.name, _ARGUMENTS)]
    except ValueError:
        is_same = False
    if not is_same:
        return (
            f"The parser of the family {model.family.name} does not read the template's call: it gives {trip.parsed}."
        )
    return None if trip.stops else "No stop token ends the template's turn, so the model would write on."


def check(options: argparse.Namespace) -> None:
    model = named_model(options)
    print(f"family     {model.family.name} ({_family_source(model, options)})")
    print(f"template   {_template_source(model)}")
    library = model.family.library
    print("tokenizer ", f"built into the {library.name} library" if library else " and ".join(model.tokenizer.files))
    print(f"context    {model.spec.max_model_len} tokens")
    for token_id, sources in end_token_sources(model).items():
        print(f"stop token {token_id} {model.tokenizer.decode([token_id])!r} from {', '.join(sources)}")
    if problem := _call_problem(model):
        raise SettingsError(problem)
    print("The call survives the template and the parser.")
