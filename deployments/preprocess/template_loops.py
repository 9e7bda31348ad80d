"""Finds the loops of a chat template that can be resumed, and adds the hooks by which `loop_resume` does it.

An iteration of a loop can depend only on its item, on `loop`, and on the variables from outside that the body names,
directly or through a macro. The sandbox lets it change nothing but namespaces. So if all of these are as they were in
the last rendering, the iteration writes what it wrote then. This is read off the template's syntax tree, and holds for
any template. A loop for which it cannot be shown is left as it is, and always runs in full.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

RENDERING = "_baton_rendering"
"""The variable in which a template with hooks must be given its `Rendering`."""
_ITEMS, _LOOP = "_baton_items", "_baton_loop"

_NEAR_ATTRIBUTES = frozenset(["index", "index0", "first", "last", "previtem", "nextitem", "cycle"])
"""The attributes of `loop` that look no further than the next item, unlike `length` or `revindex`."""


def _load(name: str) -> nodes.Name:
    return nodes.Name(name, "load")


def _hook(name: str, subject: nodes.Expr, *arguments: nodes.Expr) -> nodes.Filter:
    """Hooks are filters, because the sandbox makes a call several times as dear."""
    return nodes.Filter(subject, name, list(arguments), [], None, None)


def _walk(roots: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    for root in roots:
        yield root
        yield from root.find_all(nodes.Node)


def _names_read(roots: Iterable[nodes.Node]) -> Counter[str]:
    return Counter(
        node.name
        for node in _walk(roots)
        if isinstance(node, nodes.NSRef) or (isinstance(node, nodes.Name) and node.ctx == "load")
    )


def _fixed_macros(tree: nodes.Template) -> dict[str, set[str]]:
    """The macros whose name can mean nothing else, each with the names that it reads from outside."""
    bound = Counter(node.name for node in tree.find_all(nodes.Name) if node.ctx != "load")
    bound.update(macro.name for macro in tree.find_all(nodes.Macro))
    return {
        macro.name: _names_read([macro]).keys() - {argument.name for argument in macro.args}
        for macro in tree.body
        if isinstance(macro, nodes.Macro) and bound[macro.name] == 1
    }


def _looks_only_near(loop: nodes.For) -> bool:
    near = sum(
        isinstance(node, nodes.Getattr) and node.node == _load("loop") and node.attr in _NEAR_ATTRIBUTES
        for node in _walk(loop.body)
    )
    return near == _names_read(loop.body)["loop"]


class _Hooks(NodeTransformer):
    def __init__(self, tree: nodes.Template) -> None:
        self._macros = _fixed_macros(tree)
        self._count = 0

    def generic_visit(self, node: nodes.Node, *arguments: object, **options: object) -> nodes.Node:
        """Only at the top level does a loop write straight to the output, and see the same variables as the macros."""
        return super().generic_visit(node) if isinstance(node, nodes.Template | nodes.If) else node

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        if loop.test or loop.else_ or loop.recursive or not _looks_only_near(loop) or loop.find(nodes.Block):
            return loop
        # A list that the body only indexes, as in `messages[loop.index0 + 1]`, may grow beyond the indices it used.
        lookups = [
            (node, node.node.name)
            for node in _walk(loop.body)
            if isinstance(node, nodes.Getitem)
            and isinstance(node.node, nodes.Name)
            and not isinstance(node.arg, nodes.Slice)
            and not (isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str))
        ]
        own = {"loop"} | {node.name for node in _walk([loop.target]) if isinstance(node, nodes.Name)}
        indexed = Counter(name for _, name in lookups)
        whole = self._through_macros((_names_read(loop.body) - indexed).keys() - own)
        for node, name in lookups:
            node.arg = _hook("_note_index", _load(_LOOP), _load(name), node.arg)
        variables = [
            nodes.Dict([nodes.Pair(nodes.Const(name), _load(name)) for name in sorted(names)])
            for names in (whole, indexed.keys() - own - whole)
        ]
        self._count += 1
        enter = _hook("_enter_loop", _load(RENDERING), nodes.Const(self._count), _load(_ITEMS), *variables)
        skip = nodes.If(_hook("_skips_item", _load(_LOOP)), [nodes.Continue()], [], [])
        hooked = nodes.For(loop.target, _load(_ITEMS), [skip, *loop.body], [], None, False)
        body = [nodes.Assign(nodes.Name(_LOOP, "store"), enter), hooked]
        return nodes.With([nodes.Name(_ITEMS, "param")], [loop.iter], body).set_lineno(loop.lineno)

    def _through_macros(self, names: set[str]) -> set[str]:
        """Replace each macro among the names with the names that it reads."""
        found: set[str] = set()
        while names:
            found |= names
            names = {inner for name in names for inner in self._macros.get(name, ())} - found
        return found - self._macros.keys()


def with_loop_hooks(tree: nodes.Template) -> nodes.Template:
    # With `sameas`, a template could tell an object that the last rendering left from an equal one of this rendering.
    arguments = [argument for test in tree.find_all(nodes.Test) if test.name == "sameas" for argument in test.args]
    if all(isinstance(argument, nodes.Const) for argument in arguments):
        _Hooks(tree).visit(tree)
    return tree
