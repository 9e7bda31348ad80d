"""Chooses a tokenizer by the files that a model has."""

from pathlib import Path

from deployments.contracts.errors import SettingsError
from deployments.model.tekken import TEKKEN_FILE
from deployments.model.tokenizer import Tokenizer, TokenizerConfig


def load_tokenizer(folder: Path, config: TokenizerConfig) -> Tokenizer:
    # Each library is imported only for a model that needs it.
    if (folder / "tiktoken.model").is_file():
        from deployments.model.tiktoken_tokenizer import TiktokenTokenizer

        return TiktokenTokenizer(folder, config)
    if (folder / "tokenizer.json").is_file() or (folder / "merges.txt").is_file():
        from deployments.model.hf_tokenizer import HFTokenizer

        return HFTokenizer(folder, config)
    if (folder / TEKKEN_FILE).is_file():
        from deployments.model.tekken_tokenizer import TekkenTokenizer

        return TekkenTokenizer(folder)
    raise SettingsError(
        f"{folder} has no tokenizer: it needs tokenizer.json, tiktoken.model, tekken.json, "
        "or vocab.json with merges.txt."
    )
