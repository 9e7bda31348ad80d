"""Finds a model's files in a local folder, or downloads them from the Hugging Face Hub."""

import re
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from deployments.contracts.errors import SettingsError
from deployments.contracts.json_text import read_json
from deployments.contracts.model import Location

_SMALL_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
_NO_GGUF = "is in the GGUF format, which Baton cannot serve: name the model's original repository, with safetensors."
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def locate(source: str, revision: str | None) -> Location:
    """Pin a folder to its absolute path, or a hub id to the commit that `revision` names now."""
    if (path := Path(source).expanduser()).is_dir():
        if not (path / "config.json").exists() and any(path.glob("*.gguf")):
            raise SettingsError(f"{source!r} {_NO_GGUF}")
        return Location(str(path.absolute()))
    if source.lower().endswith("gguf") or re.search(r"gguf:\w+$", source, re.IGNORECASE):
        raise SettingsError(f"{source!r} {_NO_GGUF}")
    if path.is_file():
        raise SettingsError(f"{source!r} is a file. Name the model's folder.")
    if source.startswith(("/", ".", "~")):
        raise SettingsError(f"The model folder {source!r} does not exist.")
    return Location(source, _download(source, revision, _SMALL_FILES).name)


@cache
def small_files(location: Location) -> Path:
    """A folder that holds the configs, tokenizer and template."""
    return Path(location.path) if location.commit is None else _download(location.path, location.commit, _SMALL_FILES)


def weights(location: Location) -> Path:
    """A folder that holds the weights too."""
    if location.commit is None:
        return Path(location.path)
    return _download(location.path, location.commit, [*_SMALL_FILES, "*.safetensors", "*.safetensors.index.json"])


def module_files(location: Location, folder: str) -> Path:
    """One of the folders that `modules.json` names."""
    if location.commit is None:
        return Path(location.path) / folder
    return _download(location.path, location.commit, [f"{folder}/config.json", f"{folder}/model.safetensors"]) / folder


def weight_bytes(location: Location) -> int:
    """The size of the safetensors files, without downloading them. It is 0 if the hub does not say."""
    if location.commit is None:
        return sum(file.stat().st_size for file in Path(location.path).glob("model*.safetensors"))
    from huggingface_hub import HfApi

    with suppress(Exception):
        files = HfApi().list_repo_tree(location.path, revision=location.commit)
        return sum(getattr(file, "size", 0) for file in files if fnmatch(file.path, "model*.safetensors"))
    return 0


def locate_adapter(source: str) -> tuple[Location, int]:
    """Return a LoRA adapter's pinned location and its rank."""
    is_folder = source.startswith(("/", ".", "~")) or Path(source).is_dir()
    location = locate(source, None) if is_folder else Location(source, _download(source, None, _ADAPTER[:1]).name)
    folder = Path(location.path) if is_folder else _download(source, location.commit, _ADAPTER[:1])
    if not isinstance(rank := read_object(folder / _ADAPTER[0]).get("r"), int):
        raise SettingsError(f"{source!r} is no LoRA adapter: it has no {_ADAPTER[0]} with a rank.")
    return location, rank


def adapter_folder(location: Location) -> Path:
    return Path(location.path) if location.commit is None else _download(location.path, location.commit, _ADAPTER)


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    # The hub's client is slow to import, and a local folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    nested = [] if "/" in patterns[0] else ["*/*"]
    try:
        with nullcontext() if "*.safetensors" in patterns else disable_progress_bars():
            folder = snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=nested)
    except Exception as error:
        raise SettingsError(_why_missing(repository, revision, error)) from None
    return Path(folder)


def _why_missing(repository: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

    causes = [error, error.__cause__]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{repository!r} is gated: accept its terms on the model hub, and set HF_TOKEN."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{repository!r} has no revision {revision or 'main'!r} on the model hub."
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    if isinstance(error, HFValidationError) or statuses & {401, 403, 404}:
        return f"{repository!r} is no folder and no model on the hub: check its spelling, or set HF_TOKEN."
    return f"{repository!r} is not a folder, and the model hub did not supply it: {' '.join(str(error).split())}"


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file's object, or an empty one if the file is absent."""
    if not path.is_file():
        return {}
    try:
        value = read_json(path.read_bytes())
    except ValueError as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise SettingsError(f"{path} must hold a JSON object.")
    return value
