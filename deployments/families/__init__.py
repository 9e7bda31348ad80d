"""Model families: tables of a model's markers and call syntax. Every module here that defines `FAMILY` is one."""

import importlib
import pkgutil

from deployments.families.base import Family

FAMILIES: dict[str, Family] = {}  # One of the modules imports this.
_modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
FAMILIES.update({module.FAMILY.name: module.FAMILY for module in _modules if "FAMILY" in vars(module)})


def known_family(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"{name!r} is none of {', '.join(sorted(FAMILIES))}")
    return name


def candidates(template: str, model_type: str | None) -> list[Family]:
    """The families that a model may belong to: by its chat template, the likeliest first, and by its `model_type`."""
    matches = [family for family in FAMILIES.values() if family.clues and all(c in template for c in family.clues)]
    matches.sort(key=lambda family: -len(family.clues))
    return matches + [f for f in FAMILIES.values() if model_type in f.model_types and f not in matches]
