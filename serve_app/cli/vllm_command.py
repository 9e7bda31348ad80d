"""Reads the flags of a `vllm serve` command line that `baton serve` does not have itself."""

import argparse
import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from deployments.contracts.errors import SettingsError
from serve_app.cli.model_options import json_or_text

SHORT = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "dc": "diffusion_config",
}
_FAMILY = "Baton recognises the model's format itself, and --family overrides it"
_ALWAYS = "Baton always does that"
_LOG = "see --request-log and --record"
NOTED = {
    **dict.fromkeys(["enable_auto_tool_choice", "tool_call_parser", "reasoning_parser"], _FAMILY),
    **dict.fromkeys(["tool_parser_plugin", "reasoning_parser_plugin", "chat_template_content_format"], _FAMILY),
    **dict.fromkeys(["enable_prompt_tokens_details", "enable_request_id_headers", "sse_keep_alive_interval"], _ALWAYS),
    **dict.fromkeys(["disable_uvicorn_access_log", "disable_fastapi_docs", "disable_log_requests"], _ALWAYS),
    **dict.fromkeys(["uvicorn_log_level", "disable_access_log_for_endpoints", "log_error_stack"], _LOG),
    **dict.fromkeys(["max_log_len", "enable_log_outputs", "enable_log_deltas"], _LOG),
    "enable_server_load_tracking": "/status and /metrics have the load",
    "enable_per_request_metrics": "a request can set `return_timings`",
    "api_server_count": "the setting `stages` scales the front end",
}
"""Flags that can be left out without changing a reply, with the reason."""
_SEVERAL_NODES = (
    "Ray places the replicas: use --replicas, or --distributed-executor-backend ray for a model on several nodes"
)
_COUNTERPARTS = {
    r"ssl_.*|enable_ssl_refresh": "end TLS in a load balancer or an ingress controller",
    "root_path": "set `route_prefix` in a config file",
    "middleware": "use the setting `hooks`",
    "tool_server": "use the setting `mcp_servers`",
    "tool_strict_level": "use `strict` on a tool, or the setting `constrain_tools`",
    "otlp_traces_endpoint": "set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "allow_credentials|allowed_(methods|headers)": "--cors-origin allows all methods and headers, without cookies",
    "uds|grpc|grpc_port": "Baton listens on --host and --port, and Python callers can use a handle",
    "return_tokens_as_token_ids": "set the request field of that name",
    "reasoning_effort_map|anthropic_disabled_thinking_effort": "Baton reads the efforts from the template",
    "trust_request_.*|allowed_local_media_path": "a client can name no template, processor option or local file",
    "headless|nnodes|node_rank|master_.*|dp_supervisor_.*|data_parallel_(?!size$|backend$).*": _SEVERAL_NODES,
    "response_role|exclude_tools_when_.*|enable_(tokenizer_info_endpoint|scale_out|offline_docs|flash_late_.*)"
    "|cohere_.*|tokens_only|fingerprint_.*|max_tokenize_tokens|mm_tensor_refs_config"
    "|h11_.*": "Baton has no counterpart, so leave it out",
}
_SWITCH = re.compile("(enable|disable)_(?!access_log).*|log_error_stack")
_LISTS = ("lora_modules", "api_key", "allowed_media_domains")


@cache
def engine_arguments() -> dict[str, str]:
    """Each of vLLM's names, with `switches`, `lists` or `others`."""
    groups = yaml.safe_load((files(__package__) / "vllm_arguments.yaml").read_bytes())
    return {name: group for group, names in groups.items() for name in names.split()}


def _nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def refuse_unknown_arguments(given: Iterable[str]) -> None:
    for name in set(given) - engine_arguments().keys():
        raise SettingsError(
            f"engine_args.{name} is not an argument of vLLM. The nearest is {_nearest(name, engine_arguments())}."
        )


def counterpart(name: str) -> str | None:
    return next((text for pattern, text in _COUNTERPARTS.items() if re.fullmatch(pattern, name)), None)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _adapters(values: list[str]) -> dict[str, str]:
    entries: list[Any] = [json_or_text(value) if value.startswith("{") else value.split("=", 1) for value in values]
    try:
        return dict((entry["name"], entry["path"]) if isinstance(entry, dict) else entry for entry in entries)
    except (KeyError, ValueError):
        raise SettingsError("--lora-modules takes NAME=PATH, or JSON with a `name` and a `path`.") from None


def _listed(value: str) -> list[str]:
    return list(map(str, given)) if isinstance(given := json_or_text(value), list) else [value]


_AS_OWN: dict[str, Callable[[list[str]], list[str]]] = {
    "model": lambda values: values,
    "served_model_name": lambda names: [f"--name={names[0]}", *(f"--alias={name}" for name in names[1:])],
    "allowed_origins": lambda values: [f"--cors-origin={origin}" for origin in _listed(values[0])],
    "api_key": lambda keys: [f"--api-key={key}" for key in keys],
}
TRANSLATED = (
    *_AS_OWN,
    "lora_modules",
    "default_chat_template_kwargs",
    "enable_force_include_usage",
    "allowed_media_domains",
)


@dataclass
class Translation:
    own: list[str] = field(default_factory=list)
    """The arguments for Baton's own parser."""
    engine_args: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, path: list[str], values: list[str], is_on: bool) -> None:
        value = (
            list(map(json_or_text, values))
            if engine_arguments().get(name) == "lists"
            else json_or_text(values[0])
            if values
            else is_on
        )
        if name in NOTED:
            self.notes.append(f"{_flag(name)} is not needed: {NOTED[name]}.")
        elif name in _AS_OWN:
            self.own += _AS_OWN[name](values)
        elif name == "enable_force_include_usage":
            self.own += ["--force-include-usage"] * is_on
        elif name == "lora_modules":
            self.model["adapters"] = _adapters(values)
        elif name == "allowed_media_domains":
            self.shared["media_urls"] = {"allowed_domains": values}
        elif name == "default_chat_template_kwargs":
            _put(self.model, ["chat_template_kwargs", *path], value)
        elif name == "max_model_len" and value in (-1, "auto"):
            self.notes.append("--max-model-len must be a number to take effect, since all stages must agree on it.")
        else:
            _put(self.engine_args, [name, *path], value)


def _put(target: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise SettingsError(f"{_flag(path[0])} is given both as a value and with keys.")
    target[path[-1]] = value


def _is_flag(argument: str) -> bool:
    return bool(re.match("--?[a-zA-Z]", argument))


def _from_file(path: str) -> Iterator[str]:
    """vLLM's `--config` is a mapping of flags. A Serve config stays as it is."""
    try:
        given = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError):
        given = None  # `serve_config` says what is wrong with it.
    if not isinstance(given, dict) or "applications" in given:
        yield from ("--config", path)
        return
    for name, value in given.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif value is not None:
            yield f"--{name}"
            yield from (
                each if isinstance(each, str) else json.dumps(each)
                for each in (value if isinstance(value, list) else [value])
            )


def _name_of(flag: str, own: list[str]) -> tuple[str, bool]:
    """vLLM's name for a flag that is not Baton's own, and False if it begins with `--no-`."""
    name = flag[2:].replace("-", "_") if flag.startswith("--") else SHORT.get(flag[1:], flag[1:])
    known = {*engine_arguments(), *NOTED, *TRANSLATED}
    is_on = name in known or not name.startswith("no_")
    name = name if is_on else name[3:]
    if name not in NOTED and (instead := counterpart(name)):
        raise SettingsError(f"{flag} is not supported: {instead}.")
    if name not in known:
        raise SettingsError(f"There is no option {flag}. The nearest is {_nearest(flag, [*own, *map(_flag, known)])}.")
    return name, is_on


def translate(arguments: list[str], parser: argparse.ArgumentParser, is_pasted: bool) -> Translation:
    """`arguments` follow `serve`. If the line `is_pasted`, it began with `vllm`, and vLLM's reading of a flag wins."""
    own = [flag for flag in parser._option_string_actions if not (is_pasted and flag == "--api-key")]
    result, rest = Translation(), list(arguments)
    if is_pasted and "--config" in rest[:-1]:
        place = rest.index("--config")
        others = rest[:place] + rest[place + 2 :]
        positional = int(bool(others) and not _is_flag(others[0]))
        rest = [*others[:positional], *_from_file(rest[place + 1]), *others[positional:]]  # The command line wins.
    if is_pasted and (key := os.environ.get("VLLM_API_KEY")):
        result.own.append(f"--api-key={key}")
    while rest:
        written, has_value, attached = (argument := rest.pop(0)).partition("=")
        flag, *path = written.replace("_", "-").split(".")[0], *written.split(".")[1:]
        if not _is_flag(argument):
            result.own.append(argument)
        elif flag in own or (
            not is_pasted
            and flag[2:].replace("-", "_") not in engine_arguments()
            and any(o.startswith(flag) for o in own)
        ):
            result.own.append(flag + has_value + attached)
        else:
            name, is_on = _name_of(flag, own)
            result.add(name, path, [attached] if has_value else _values(name, rest), is_on)
    return result


def _values(name: str, rest: list[str]) -> list[str]:
    """Takes a flag's values from the arguments that follow it."""
    kind = engine_arguments().get(name) or ("switches" if _SWITCH.fullmatch(name) else "others")
    if kind == "switches":
        return []
    count = next((place for place, argument in enumerate(rest) if _is_flag(argument)), len(rest))
    if not count:
        raise SettingsError(f"{_flag(name)} needs a value.")
    return [rest.pop(0) for _ in range(count if kind == "lists" or name in _LISTS else 1)]
