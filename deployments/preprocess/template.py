"""Runs chat templates in a sandbox with the Jinja options and filters of Transformers, where they were tested."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.preprocess.guard import GUARD, unguarded
from deployments.runtime.deadline import check_deadline

_NOT_ASCII = re.compile(f"[^\x00-\x7e{GUARD}]")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Transformers' `tojson`, which unlike Jinja's keeps key order and does not escape HTML. Nor is `GUARD` escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _finalize(value: Any) -> Any:
    """Print a list or mapping with its guards intact. Python's `str` would write each as an escape sequence."""
    return _string(value) if isinstance(value, dict | list) else value


def _string(value: Any) -> str:
    if isinstance(value, dict | list):
        return re.sub(r"\\(?:\\|udbff)", lambda match: GUARD if len(match[0]) > 2 else match[0], str(value))
    return str(value)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Checks the deadline for each item of `map`, `select` and the like, which loop outside the template's code."""

    def call_filter(self, *arguments: Any, **options: Any) -> Any:
        check_deadline()
        return super().call_filter(*arguments, **options)

    def call_test(self, *arguments: Any, **options: Any) -> Any:
        check_deadline()
        return super().call_test(*arguments, **options)


@jinja2.pass_context  # This keeps Jinja from evaluating the filter once, at compile time.
def _checkpoint(_context: jinja2.runtime.Context, value: Any) -> Any:
    check_deadline()
    return value


def _with_checkpoints(tree: nodes.Template) -> nodes.Template:
    """Add a check of the deadline to every part of a template that can run more than once."""

    def checked(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "_checkpoint", [], [], None, None)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))):
        assert isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block)
        node.body.insert(0, nodes.ExprStmt(checked(nodes.Const(None))).set_lineno(node.lineno))
        if isinstance(node, nodes.For) and isinstance(node.test, nodes.Expr):
            node.test = checked(node.test).set_lineno(node.lineno)
    tree.set_environment(_environment)
    return tree


_environment = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag], finalize=_finalize
)
_environment.filters.update(tojson=_tojson, string=_string, _checkpoint=_checkpoint)
_environment.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are given to every rendering that does not set them itself."""
        try:
            self._template = _environment.from_string(_with_checkpoints(_environment.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise SettingsError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        self._variables = {"bos_token": "", "eos_token": "", "tools": None, "documents": None, **variables}

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables})
        except TimeoutError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unguarded(str(error))
            raise InvalidRequest(f"The chat template refused the conversation: {reason}", "messages") from None
