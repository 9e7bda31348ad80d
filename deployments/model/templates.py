"""Finds a model's chat templates."""

from pathlib import Path

from deployments.model.files import read_object


def template_file(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return "chat_template.jinja"
    names = ("tokenizer_config.json", "chat_template.json")
    return next((name for name in names if read_object(folder / name).get("chat_template")), None)


def read_templates(folder: Path) -> dict[str, str]:
    """The model's chat templates by name. Most models have only `default`, and base models have none."""
    if (name := template_file(folder)) is None:
        return {}
    if name.endswith(".jinja"):
        return {"default": (folder / name).read_text(encoding="utf-8-sig")}
    template = read_object(folder / name)["chat_template"]
    return {"default": template} if isinstance(template, str) else {t["name"]: t["template"] for t in template}
