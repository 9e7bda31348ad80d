"""A coding agent's tools: twenty, with about 30 kB of descriptions and schemas."""

import random
from typing import Any

from benchmarks.agent_traffic.text import Text

_STRING, _FLAG = {"type": "string"}, {"type": "boolean", "default": False}
_COUNT = {"type": "integer", "minimum": 0}
_STRINGS = {"type": "array", "items": _STRING}


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


def _object(properties: dict[str, Any], required: int) -> dict[str, Any]:
    names = list(properties)[:required]
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def _list_of(**properties: Any) -> dict[str, Any]:
    return {"type": "array", "items": _object(properties, len(properties)), "minItems": 1}


_PARAMETERS: dict[str, dict[str, Any]] = {
    "run_command": {"command": _STRING, "timeout_ms": _COUNT, "in_background": _FLAG},
    "write_file": {"content": _STRING, "path": _STRING},
    "apply_patch": {"patch": _STRING, "dry_run": _FLAG},
    "search_text": {"pattern": _STRING, "path": _STRING, "mode": _one_of("lines", "files", "count"), "around": _COUNT},
    "read_file": {"path": _STRING, "offset": _COUNT, "limit": _COUNT},
    "edit_file": {"path": _STRING, "edits": _list_of(old=_STRING, new=_STRING), "replace_all": _FLAG},
    "find_files": {"pattern": _STRING, "path": _STRING},
    "list_folder": {"path": _STRING, "ignore": _STRINGS},
    "read_output": {"job": _STRING, "filter": _STRING},
    "stop_command": {"job": _STRING},
    "edit_notebook": {"path": _STRING, "cell": _COUNT, "source": _STRING, "kind": _one_of("code", "markdown")},
    "fetch_page": {"url": _STRING | {"format": "uri"}, "question": _STRING},
    "search_web": {"query": _STRING, "allowed_domains": _STRINGS, "blocked_domains": _STRINGS},
    "write_plan": {"steps": _list_of(title=_STRING, state=_one_of("pending", "running", "done"))},
    "start_agent": {"task": _STRING, "kind": _one_of("explore", "plan", "general"), "in_background": _FLAG},
    "ask_user": {"questions": _list_of(question=_STRING, options=_list_of(label=_STRING, detail=_STRING))},
    "run_tests": {"paths": _STRINGS, "keyword": _STRING, "stop_at_first": _FLAG},
    "show_diff": {"revision": _STRING, "paths": _STRINGS},
    "find_symbol": {"symbol": _STRING, "kind": _one_of("definition", "references"), "limit": _COUNT},
    "diagnostics": {"path": _STRING, "severity": _one_of("hint", "warning", "fatal")},
}
CALLED = {name: next(iter(_PARAMETERS[name])) for name in list(_PARAMETERS)[:4]}
"""The tools that histories call, each with the one parameter that it requires."""


def tools(english: Text) -> list[dict[str, Any]]:
    chance = random.Random(0)

    def described(schema: dict[str, Any]) -> dict[str, Any]:
        return schema | {"description": english.prose(chance, 15)[0].strip()}

    return [
        {
            "name": name,
            "description": english.prose(chance, chance.randint(40, 320))[0].strip(),
            "parameters": _object({key: described(schema) for key, schema in parameters.items()}, required=1),
        }
        for name, parameters in _PARAMETERS.items()
    ]
