"""Finds a model's files in a local folder, or downloads them from the Hugging Face Hub."""

from contextlib import nullcontext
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
]
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def locate(source: str, revision: str | None) -> Location:
    """Pin a folder to its absolute path, or a hub id to the commit that `revision` names now."""
    if (path := Path(source).expanduser()).is_dir():
        return Location(str(path.absolute()))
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

    try:
        with disable_progress_bars() if patterns is _SMALL_FILES else nullcontext():
            folder = snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:
        reason = " ".join(str(error).split())
        raise SettingsError(f"{repository!r} is not a folder, and the model hub did not supply it: {reason}") from None
    return Path(folder)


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
