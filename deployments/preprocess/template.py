"""Chat templates, in the Jinja set-up that their authors tested them in."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.preprocess.guard import GUARD, unguarded

_NOT_ASCII = re.compile(f"[^\x00-\x7e{GUARD}]")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps key order and leaves HTML alone. A guard is never escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _finalize(value: Any) -> Any:
    """Python's `str` of a list or mapping would spell a guard out."""
    return _string(value) if isinstance(value, dict | list) else value


def _string(value: Any) -> str:
    if isinstance(value, dict | list):
        return re.sub(r"\\(?:\\|udbff)", lambda match: GUARD if len(match[0]) > 2 else match[0], str(value))
    return str(value)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


_environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag], finalize=_finalize
)
_environment.filters.update(tojson=_tojson, string=_string)
_environment.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are given to every rendering that does not set them itself."""
        try:
            self._template = _environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SettingsError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        self._variables = {"bos_token": "", "eos_token": "", "tools": None, "documents": None, **variables}

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables})
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unguarded(str(error))
            raise InvalidRequest(f"The chat template refused the conversation: {reason}", "messages") from None
