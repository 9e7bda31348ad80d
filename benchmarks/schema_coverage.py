"""Measures the share of valid values that the grammar allows, beside xgrammar alone on the same schemas.

    python -m benchmarks.schema_coverage --suite JSON-Schema-Test-Suite/tests/draft2020-12 --mcp 'COMMAND' …

The suite's valid instances are each given to a tool as its one argument. The values for pydantic's, zod's and the MCP
servers' tools are generated. A value counts as allowed if it is with its keys as they come, or in the schema's order.
Invalid instances show what the loosening costs.
"""

import argparse
import asyncio
import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Constraints, Tool
from deployments.families.spelling import spell_calls
from deployments.families.value_types import ValueSchema
from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.merging import members_of
from deployments.generate.grammar.probe import probe
from serve_app.tools.address import Address
from serve_app.tools.connection import Connection
from tests.support.models import load
from tests.support.schemas import SCHEMAS, valid_values

_FIRST_BYTE = 100
_TOKENS = {_FIRST_BYTE + byte: bytes([byte]) for byte in range(256)} | {(_STOP := _FIRST_BYTE + 256): b""}


class Case(NamedTuple):
    name: str
    schema: dict[str, Any]
    valid: list[Any]
    invalid: list[Any]


def _moved(schema: Any) -> Any:
    """The schema with its references rewritten for its place as the property `value`."""
    if isinstance(schema, list):
        return list(map(_moved, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: each if key in ("const", "enum") else _moved(each) for key, each in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target[:2] in ("#", "#/"):
        moved["$ref"] = f"#/properties/value{target[1:]}"
    return moved


def _suite(folder: Path) -> Iterator[Case]:
    def whole_numbers(text: str) -> int | float:
        """JSON Schema takes 1.0 and 1 for one value, so a grammar need allow only one of them."""
        return int(number) if (number := float(text)).is_integer() else number

    for file in sorted(folder.glob("*.json")):
        for group in json.loads(file.read_bytes(), parse_float=whole_numbers):
            schema = {"type": "object", "properties": {"value": _moved(group["schema"])}, "required": ["value"]}
            valid, invalid = ([{"value": t["data"]} for t in group["tests"] if t["valid"] == v] for v in (True, False))
            yield Case(f"{file.stem}: {group['description']}", schema, valid, invalid)


async def _listed(command: str) -> dict[str, Any]:
    connection = Connection(Address(command=shlex.split(command)))
    try:
        return {tool.name: tool.input_schema for tool in await connection.list_tools()}
    finally:
        connection.close()
        await connection.holder


def _ordered(value: Any, schema: ValueSchema) -> Any:
    if isinstance(value, list):
        return [_ordered(item, schema.item()) for item in value]
    if not isinstance(value, dict):
        return value
    listed = [key for each in schema.alternatives for key in members_of(each, "properties") if key in value]
    return {key: _ordered(value[key], schema.member(key)) for key in [*listed, *value]}


def _allowed(tag: str, case: Case, spell: Callable[[Any], str]) -> list[bool]:
    values = case.valid + case.invalid
    texts = [spell(each) for value in values for each in (value, _ordered(value, ValueSchema(case.schema)))]
    replies = [[*(_FIRST_BYTE + byte for byte in text.encode(errors="surrogatepass")), _STOP] for text in texts]
    try:
        refusals = probe.refusals(tag, _TOKENS, _STOP, replies)
    except (ValueError, TimeoutError):
        return [False] * len(values)
    return [None in refusals[place : place + 2] for place in range(0, len(texts), 2)]


def _alone(case: Case) -> list[bool]:
    tag = json.dumps({"type": "structural_tag", "format": {"type": "json_schema", "json_schema": case.schema}})
    return _allowed(tag, case, lambda value: json.dumps(value, ensure_ascii=False))


def _baton(case: Case, family: str, is_strict: bool) -> list[bool]:
    model, tools = load(family=family), [Tool("f", "", case.schema, is_strict)]
    prompt = Prompt(model="m", sequences=[], tools=tools, constraints=Constraints(), start="content")
    try:
        return _allowed(build_grammar(model, prompt), case, lambda value: spell_calls(model.calls, [("f", value)]))
    except InvalidRequest:
        return [False] * len(case.valid + case.invalid)


def _report(source: str, cases: list[Case], show_misses: bool) -> None:
    columns = {
        "xgrammar alone": _alone,
        "Baton, JSON": lambda case: _baton(case, "hermes", False),
        "Baton, tags": lambda case: _baton(case, "qwen3_coder", False),
        "Baton, JSON, strict": lambda case: _baton(case, "hermes", True),
    }
    valid, invalid = sum(len(case.valid) for case in cases), sum(len(case.invalid) for case in cases)
    print(f"{source}: {len(cases)} schemas, {valid} valid and {invalid} invalid values")
    for name, judge in columns.items():
        counts: Counter[str] = Counter()
        for case in cases:
            allowed = judge(case)
            counts["valid"] += sum(allowed[: len(case.valid)])
            counts["invalid"] += sum(allowed[len(case.valid) :])
            for value in (value for value, is_allowed in zip(case.valid, allowed, strict=False) if not is_allowed):
                if show_misses and name.startswith("Baton"):
                    print(f"    {name} forbids {json.dumps(value)[:80]} for {case.name}")
        print(
            f"  {name}: allows {counts['valid']} valid ({counts['valid'] / valid:.1%}) and {counts['invalid']} invalid"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", type=Path, help="a folder of the JSON Schema Test Suite, for one draft")
    parser.add_argument("--mcp", action="append", default=[], help="the command of an MCP server that speaks stdio")
    parser.add_argument("--misses", action="store_true", help="print each valid value that Baton forbids")
    given = parser.parse_args()
    served = {name: schema for command in given.mcp for name, schema in asyncio.run(_listed(command)).items()}
    for source, schemas in (("pydantic, zod and by hand", SCHEMAS), ("MCP servers", served)):
        if cases := [Case(name, schema, valid_values(schema, 50), []) for name, schema in schemas.items()]:
            _report(source, cases, given.misses)
    if given.suite:
        _report("JSON Schema Test Suite", list(_suite(given.suite)), given.misses)


if __name__ == "__main__":
    main()
