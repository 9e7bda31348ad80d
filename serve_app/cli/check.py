"""`baton check` prints a model's family as YAML for the setting `family`. Comments say where each fact came from."""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import replace

import yaml

from deployments.contracts.errors import SettingsError
from deployments.families.description import describe
from deployments.generate.stop_tokens import end_token_sources
from deployments.model.files import small_files
from deployments.model.loading import Model
from deployments.model.templates import template_file
from serve_app.cli.model_options import named_model
from serve_app.recognition import Recognised

_SOURCES = {
    "setting": "set by --family",
    "built_in": "built in",
    "response_template": "from the response_template in tokenizer_config.json",
    "chat_template": "from the chat template",
    "fallback": "since no other fits",
}


class _Dumper(yaml.SafeDumper):
    """Writes each text on one line, and each list too."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')

    def represent_list(self, items: object) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)  # type: ignore[arg-type]


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def _template_source(model: Model) -> str:
    if model.spec.chat_template:
        return "set by --chat-template"
    if model.library:
        return f"none is used: the {model.library.name} library renders"
    return template_file(small_files(model.spec.tokenizer)) or "none"


def _facts(recognised: Recognised) -> Iterator[str]:
    model, spec = recognised.model, recognised.model.spec
    yield f"family     {model.family.name} ({_SOURCES[spec.recognised_by or 'built_in']})"
    yield from (f"not used   {title}: {reason}" for title, reason in recognised.rejected.items())
    yield f"template   {_template_source(model)}"
    files = f"built into the {model.library.name} library" if model.library else " and ".join(model.tokenizer.files)
    yield f"tokenizer  {files}"
    yield f"context    {spec.max_model_len} tokens"
    if spec.vision:
        yield f"images     up to {spec.max_images} in a request, by the {spec.vision} processor"
    for token_id, sources in end_token_sources(model).items():
        yield f"stop token {token_id} {model.tokenizer.decode([token_id])!r} from {', '.join(sources)}"
    if spec.thinking and spec.thinking.levels:
        levels = ", ".join(f"{effort} as {value}" for effort, value in spec.thinking.levels.items())
        yield f"efforts    {spec.thinking.effort_variable} gets {levels}"
    if spec.thinking and spec.thinking.off:
        yield f"thinking   on with {spec.thinking.on or 'nothing'}, off with {spec.thinking.off}"


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())


def _comment(text: str) -> None:
    _write(f"# {' '.join(text.splitlines())}\n")


def check(options: argparse.Namespace) -> None:
    recognised = named_model(options)
    model, problem = recognised.model, recognised.model.spec.format_problem
    for fact in _facts(recognised):
        _comment(fact)
    for key, value in describe(replace(model.family, calls=model.calls)).items():
        if key in recognised.sources:
            _comment(f"From {recognised.sources[key]}.")
        _write(yaml.dump({key: value}, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=math.inf))
    if not recognised.is_proven:
        raise SettingsError(problem)
    if not (model.templates or model.library):
        raise SettingsError("The model has no chat template, so it takes only plain prompts.")
    _comment(problem or "The template's turns parse back, the grammar accepts them, and a stop token ends them.")
