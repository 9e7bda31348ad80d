"""Loading a model's small files."""

from dataclasses import dataclass
from pathlib import Path

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import ModelSpec
from deployments.families import FAMILIES
from deployments.families.base import Family
from deployments.model.config import ModelConfig
from deployments.model.files import read_object, small_files
from deployments.model.tokenizer import Tokenizer, TokenizerConfig


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    family: Family
    config: ModelConfig
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """Spellings by role, such as `eos_token`."""
    templates: dict[str, str]

    @property
    def vocabulary_size(self) -> int:
        """How many ids the model can read and write. Often more than the tokenizer uses."""
        return int(self.config.text.get("vocab_size") or self.tokenizer.size)


def load_model(spec: ModelSpec) -> Model:
    folder = small_files(spec.tokenizer)
    tokenizer_config = TokenizerConfig(folder)
    return Model(
        spec=spec,
        family=FAMILIES[spec.family],
        config=ModelConfig(small_files(spec.source), spec.engine_args),
        tokenizer=load_tokenizer(folder, tokenizer_config),
        named_tokens=tokenizer_config.named,
        templates={"default": spec.chat_template} if spec.chat_template else read_templates(folder),
    )


def load_tokenizer(folder: Path, config: TokenizerConfig) -> Tokenizer:
    # Each library is imported only for a model that needs it.
    if (folder / "tiktoken.model").is_file():
        from deployments.model.tiktoken_tokenizer import TiktokenTokenizer

        return TiktokenTokenizer(folder, config)
    if (folder / "tokenizer.json").is_file() or (folder / "merges.txt").is_file():
        from deployments.model.hf_tokenizer import HFTokenizer

        return HFTokenizer(folder, config)
    raise SettingsError(
        f"{folder} has no tokenizer: it needs tokenizer.json, tiktoken.model, or vocab.json with merges.txt."
    )


def read_templates(folder: Path) -> dict[str, str]:
    """The model's chat templates by name. Most models have only `default`, and base models have none."""
    if (file := folder / "chat_template.jinja").is_file():
        return {"default": file.read_text(encoding="utf-8-sig")}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if template := read_object(folder / name).get("chat_template"):
            return {"default": template} if isinstance(template, str) else {t["name"]: t["template"] for t in template}
    return {}
