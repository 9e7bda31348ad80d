"""Finds a model's chat templates. For a model that is published without one, Baton may have its own."""

from pathlib import Path
from typing import NamedTuple

import jinja2

from deployments.contracts.errors import SettingsError
from deployments.model.files import read_object
from deployments.model.tekken import TEKKEN_FILE, TekkenHeader, read_tekken

_SHIPPED = Path(__file__).with_name("chat_templates")
_MODEL_TYPES = ("deepseek_v32", "deepseek_v4", "deepseek_v41")
_TEKKEN_VERSIONS = (3, 7, 11, 13, 15)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class _Shipped(NamedTuple):
    purpose: str
    text: str


def template_file(folder: Path) -> str | None:
    """Where the model's template comes from: the name of a file, or a description of one of Baton's own."""
    if name := _published_file(folder):
        return name
    return f"Baton's own, for {shipped.purpose}" if (shipped := _shipped(folder)) else None


def read_templates(folder: Path) -> dict[str, str]:
    """The model's chat templates by name. Most models have only `default`, and base models have none."""
    if (name := _published_file(folder)) is None:
        return {"default": shipped.text} if (shipped := _shipped(folder)) else {}
    if name.endswith(".jinja"):
        return {"default": (folder / name).read_text(encoding="utf-8-sig")}
    template = read_object(folder / name)["chat_template"]
    return {"default": template} if isinstance(template, str) else {t["name"]: t["template"] for t in template}


def _published_file(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return "chat_template.jinja"
    names = ("tokenizer_config.json", "chat_template.json")
    return next((name for name in names if read_object(folder / name).get("chat_template")), None)


def _shipped(folder: Path) -> _Shipped | None:
    if (folder / TEKKEN_FILE).is_file():
        return _for_tekken(folder)
    if (model_type := read_object(folder / "config.json").get("model_type")) in _MODEL_TYPES:
        return _Shipped(model_type, (_SHIPPED / f"{model_type}.jinja").read_text(encoding="utf-8"))
    return None


def _nearest_efforts(own: list[str]) -> dict[str, str]:
    """Map each effort to the lowest of the model's own that is not below it, or else to the model's highest."""
    ranked = [effort for effort in _EFFORTS if effort in own]
    nearest = {
        effort: next((higher for higher in _EFFORTS[rank:] if higher in own), ranked[-1])
        for rank, effort in enumerate(_EFFORTS if ranked else ())
    }
    return nearest | {effort: effort for effort in own}


def _for_tekken(folder: Path) -> _Shipped:
    tekken = read_tekken(folder, TekkenHeader)
    if tekken.version not in _TEKKEN_VERSIONS:
        known = ", ".join(f"v{version}" for version in _TEKKEN_VERSIONS)
        raise SettingsError(
            f"{folder} has no chat template, and its {TEKKEN_FILE} is of version v{tekken.version}. "
            f"Baton has templates for {known}. Supply one with the setting `chat_template`."
        )
    # This pass has delimiters of its own, so that it leaves the chat template's Jinja as it is.
    first_pass = jinja2.Environment(
        block_start_string="«%",
        block_end_string="%»",
        variable_start_string="«",
        variable_end_string="»",
        comment_start_string="«#",
        comment_end_string="#»",
        line_statement_prefix="%%",
        undefined=jinja2.StrictUndefined,
    )
    text = first_pass.from_string((_SHIPPED / "mistral.jinja").read_text(encoding="utf-8")).render(
        version=tekken.version,
        can_think=tekken.version >= 13 and "[THINK]" in tekken.named_tokens,
        efforts=_nearest_efforts(tekken.reasoning_effort.values),
        default_effort=tekken.reasoning_effort.default or "",
    )
    return _Shipped(f"Tekken v{tekken.version}", text)
