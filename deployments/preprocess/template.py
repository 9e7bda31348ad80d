"""Runs chat templates in a sandbox with the Jinja options and filters of Transformers, where they were tested."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.preprocess.guard import GUARD, unguarded
from deployments.preprocess.loop_resume import HOOKS, Rendered, Rendering
from deployments.preprocess.template_loops import RENDERING, with_loop_hooks
from deployments.runtime.deadline import check_deadline

_NOT_ASCII = re.compile(f"[^\x00-\x7e{GUARD}]")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_OPEN_ATTRIBUTES = {
    dict: {"get", "items"},
    jinja2.runtime.LoopContext: {"index", "index0", "first", "last"},
    str: {"startswith", "endswith", "strip", "lstrip", "rstrip", "split"},
}
"""Attributes that the sandbox allows, and that templates use for every message."""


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

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Shortcuts to the sandbox's own answers. Its checks would otherwise take half of a rendering's time."""
        kind = type(obj)
        if kind is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if attribute in _OPEN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        is_variable = kind is jinja2.utils.Namespace and not attribute.startswith("_")
        if is_variable and type(value := getattr(obj, attribute, None)) in (bool, int, str):
            return value
        return super().getattr(obj, attribute)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in (dict, str):
            options.pop("_loop_vars", None)  # Jinja adds these for functions that ask for the context.
            options.pop("_block_vars", None)
            return function(*arguments, **options)
        return super().call(context, function, *arguments, **options)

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
    return tree


class _NamespaceChecks(NodeTransformer):
    """Jinja lets `{% set a.b %}…{% endset %}` write into any mapping, and messages and tools are shared by requests."""

    def visit_AssignBlock(self, block: nodes.AssignBlock) -> list[nodes.Node]:
        self.generic_visit(block)
        targets = [node for node in (block.target, *block.target.find_all(nodes.NSRef)) if type(node) is nodes.NSRef]
        # The plain form of `set` refuses all but a namespace, so each attribute is first set to itself that way.
        checks = [nodes.Assign(t, nodes.Getattr(nodes.Name(t.name, "load"), t.attr, "load")) for t in targets]
        return [*(check.set_lineno(block.lineno) for check in checks), block]


def _parsed(source: str) -> nodes.Template:
    tree = _environment.parse(source)
    _NamespaceChecks().visit(tree)
    return _with_checkpoints(tree)


def _compiled(tree: nodes.Template) -> jinja2.Template:
    tree.set_environment(_environment)
    return _environment.from_string(tree)


_environment = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag], finalize=_finalize
)
_environment.filters.update(tojson=_tojson, string=_string, _checkpoint=_checkpoint, **HOOKS)
_environment.globals.update(raise_exception=_raise_exception)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = unguarded(str(error))
        raise InvalidRequest(f"The chat template refused the conversation: {reason}", "messages") from None


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are given to every rendering that does not set them itself."""
        try:
            self._plain = _compiled(_parsed(source))
            self._resumable = _compiled(with_loop_hooks(_parsed(source)))
        except jinja2.TemplateSyntaxError as error:
            raise SettingsError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        self._variables = {"bos_token": "", "eos_token": "", "documents": None, **variables}
        self.no_tools: jinja2.Undefined | None = None
        """What `tools` is in a conversation that has none."""

    def render(self, variables: Mapping[str, Any]) -> str:
        with _refusals():
            return self._plain.render(self._context(variables))

    def extend(self, variables: Mapping[str, Any], last: Rendered | None) -> Rendered:
        """Give the text of `render`, without running the iterations again that `last` has the output of."""
        rendering = Rendering(last)
        with _refusals():
            return rendering.collect(self._resumable.generate(self._context(variables) | {RENDERING: rendering}))

    def _context(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        # The clock is a new function each time, so that no loop which reads it is ever resumed.
        clock = {"strftime_now": lambda form: datetime.now().strftime(form)}
        return {**clock, "tools": self.no_tools, **self._variables, **variables}
