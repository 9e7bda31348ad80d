"""Reads from a model's files whether it embeds or ranks, and how. The files are those of sentence-transformers."""

import re
from typing import Any, Literal

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.contracts.json_text import read_json
from deployments.contracts.model import Location, Pooling
from deployments.model.config import ModelConfig
from deployments.model.files import module_files, read_object, small_files

_MODES: dict[str, Literal["cls", "mean", "last"]] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}


class _Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def read_pooling(source: Location, config: ModelConfig) -> Pooling | None:
    folder = small_files(source)
    shared = read_object(folder / "config_sentence_transformers.json")
    lower_case = bool(read_object(folder / "sentence_bert_config.json").get("do_lower_case"))
    if any(name.endswith("ForSequenceClassification") for name in config.root.get("architectures") or ()):
        return _ranking(source, config, shared, lower_case)
    if not (file := folder / "modules.json").is_file():
        return None
    try:
        modules = msgspec.convert(read_json(file.read_bytes()), list[_Module])
    except ValueError as error:
        raise SettingsError(f"{file} cannot be read: {error}") from None
    kinds = " ".join(module.kind for module in modules)
    is_plain = all(re.fullmatch(r"[\w-]*", module.path) for module in modules)
    if not is_plain or not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", kinds) or modules[0].path:
        raise SettingsError(
            f"{source.path!r} has the modules {kinds}, and Baton runs only Pooling, Dense and Normalize."
        )
    dense = tuple(module.path for module in modules if module.kind == "Dense")
    last_layer = read_object(module_files(source, dense[-1]) / "config.json") if dense else {}
    prompts = {name: text or "" for name, text in (shared.get("prompts") or {}).items()}
    return Pooling(
        task="embed",
        mode=_mode(source, read_object(module_files(source, modules[1].path) / "config.json"), any(prompts.values())),
        activation="normalize" if kinds.endswith("Normalize") else "none",
        dense_layers=dense,
        dimensions=last_layer.get("out_features") or config.text.get("hidden_size") or config.text["dim"],
        prompts=prompts,
        default_prompt=prompts.get(shared.get("default_prompt_name"), ""),
        lower_case=lower_case,
    )


def trained_length(source: Location) -> int | None:
    length: int | None = read_object(small_files(source) / "sentence_bert_config.json").get("max_seq_length")
    return length


def _mode(source: Location, given: dict[str, Any], has_prompts: bool) -> Literal["cls", "mean", "last"]:
    named = given.get("pooling_mode") or [key[13:] for key, is_on in given.items() if "pooling_mode_" in key and is_on]
    names = [named] if isinstance(named, str) else named
    if len(names) != 1 or names[0] not in _MODES or (has_prompts and given.get("include_prompt") is False):
        raise SettingsError(
            f"{source.path!r} has a pooling that Baton lacks. It has cls, mean and lasttoken over all tokens."
        )
    return _MODES[names[0]]


def _ranking(source: Location, config: ModelConfig, shared: dict[str, Any], lower_case: bool) -> Pooling:
    root = config.root
    if (labels := root.get("num_labels") or len(root.get("id2label") or "01")) != 1:
        raise SettingsError(f"{source.path!r} classifies into {labels} labels, and Baton serves only rankers with one.")
    named = (root.get("sentence_transformers") or {}).get("activation_fn") or root.get(
        "sbert_ce_default_activation_function"
    )
    is_plain = str(shared.get("activation_fn") or named).endswith("Identity")
    return Pooling(task="rank", activation="none" if is_plain else "sigmoid", lower_case=lower_case)
