"""Reads the setting `family`: a built-in family's name, or a description as a mapping, as YAML text or in a file."""

from pathlib import Path
from typing import Any

import yaml

from deployments.families import known_family
from deployments.families.description import describe, read_description

_MAX_BYTES = 64 * 1024


def family_setting(given: Any) -> Any:
    """Return a name, or a checked description."""
    if isinstance(given, str):
        if "\n" in given or given.lstrip().startswith("{"):
            given = _yaml(given.encode())
        elif "/" in given or given.endswith((".yaml", ".yml", ".json")):
            given = _yaml(_file(given))
        else:
            return known_family(given)
    return describe(read_description(given)) if isinstance(given, dict) else given


def _file(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


def _yaml(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise ValueError(f"a description can have at most {_MAX_BYTES:,} bytes")
    try:
        description = yaml.safe_load(data)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(description, dict):
        raise ValueError("a description must be a YAML mapping, as `baton check` prints it")
    return description
