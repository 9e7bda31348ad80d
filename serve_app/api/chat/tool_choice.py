"""Chat's `tool_choice`, in all its forms."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator


def _function_name(entry: Any) -> str:
    function = entry.get("function") or entry.get("custom") if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError('a tool is named as {"type": "function", "function": {"name": …}}')
    return name


class ToolChoice(BaseModel):
    mode: Literal["auto", "none", "required", "named"] = "auto"
    names: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> dict[str, Any]:
        if given in ("auto", "none", "required", {}):
            return {"mode": given or "auto"}
        if not isinstance(given, dict):
            raise ValueError("it must be 'auto', 'none', 'required' or an object")
        if given.get("type") != "allowed_tools":
            return {"mode": "named", "names": [_function_name(given)]}
        allowed = given.get("allowed_tools")
        if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
            raise ValueError("`allowed_tools` needs a `mode` of 'auto' or 'required'")
        if not isinstance(tools := allowed.get("tools"), list):
            raise ValueError("`allowed_tools` needs a list of `tools`")
        return {"mode": allowed["mode"], "names": list(map(_function_name, tools))}
