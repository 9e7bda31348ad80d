"""Items that change which tools are offered: `additional_tools`, `tool_search_output` and `configuration_update`."""

from typing import Any

from deployments.contracts.errors import InvalidRequest
from deployments.runtime.memory import Cache, size_of
from serve_app.api.responses.sources import built_in
from serve_app.api.responses.tools import Location, Offered, Toolset, declared_tool, flat_name
from serve_app.settings.validation import field_path
from serve_app.store.records import Item
from serve_app.store.shared import content_hash

CHANGING_TOOLS = ("additional_tools", "tool_search_output", "configuration_update")
MAX_CHANGES = 100_000

_defined: Cache[bytes, list[Offered]] = Cache("tools")


def _update(item: Item) -> dict[str, list[Any]]:
    if item["type"] == "configuration_update":
        return dict(item.get("tools", {}))
    return {"add": [{"definition": tool} for tool in item["tools"]]}


def _entries(update: dict[str, list[Any]], key: str) -> list[Item]:
    return [entry[key] for entry in update.get("replace", []) + update.get("add", []) if key in entry]


def _definitions(item: Item, location: Location) -> list[Offered]:
    given = enumerate(_entries(_update(item), "definition"))
    return [each for place, entry in given for each in declared_tool(entry, (*location, "tools", place)).tools]


def check_tools(item: Item, location: Location) -> None:
    """Refuses a wrong tool when its item is read. So it does an `mcp` tool, whose credentials would be stored."""
    if item["type"] in CHANGING_TOOLS:
        update, path = _update(item), field_path((*location, "tools"))
        references = _entries(update, "reference") + update.get("remove", [])
        is_mcp = any(entry.get("type") == "mcp" for entry in _entries(update, "definition") + references)
        if is_mcp or any(built_in(str(entry.get("type"))) for entry in references):
            raise InvalidRequest(f"`{path}` changes a tool that the server runs. Change `tools` instead.", path)
        _definitions(item, location)


def _named(reference: Item, by_namespace: dict[str | None, list[str]]) -> list[str]:
    name = str(reference.get("name") or reference.get("type"))
    if reference.get("type") == "namespace":
        return by_namespace.get(name, [])
    return [flat_name(str(reference.get("namespace") or ""), name)]


def update_tools(toolset: Toolset, items: list[Item]) -> None:
    """Applies the items, which are all of `CHANGING_TOOLS`, in their order."""
    known: dict[str, Offered] = {}
    by_namespace: dict[str | None, list[str]] = {}

    def learn(tools: list[Offered]) -> list[str]:
        for each in tools:
            if each.tool.name not in known:
                by_namespace.setdefault(each.client_tool.namespace, []).append(each.tool.name)
            known[each.tool.name] = each
        return [each.tool.name for each in tools]

    learn(toolset.declared)
    offered, changes = dict.fromkeys(each.tool.name for each in toolset.in_effect), 0
    for item in items:
        if (defined := _defined.get(key := getattr(item, "digest", None) or content_hash(item))) is None:
            _defined.put(key, defined := _definitions(item, ("input",)), size_of(defined, is_sent=True))
        update = _update(item)
        offered = {} if "replace" in update else offered
        offered |= dict.fromkeys(learn(defined))
        for is_added, references in ((True, _entries(update, "reference")), (False, update.get("remove", []))):
            for name in (name for reference in references for name in _named(reference, by_namespace)):
                if (changes := changes + 1) > MAX_CHANGES:
                    raise InvalidRequest(f"`input` adds or removes tools more than {MAX_CHANGES:,} times.", "input")
                if is_added and name in known:
                    offered[name] = None
                elif not is_added:
                    offered.pop(name, None)
    toolset.offer([known[name] for name in offered])
