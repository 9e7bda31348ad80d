"""Loads a model's configs, tokenizer and templates into the `Model` that every stage works from."""

import pkgutil
from dataclasses import dataclass, replace
from functools import cached_property

from deployments.contracts.model import ModelSpec
from deployments.families import FAMILIES
from deployments.families.base import Family, PromptLibrary, PropertyOrder
from deployments.families.calls import Calls
from deployments.families.description import read_description
from deployments.model.config import ModelConfig
from deployments.model.files import small_files
from deployments.model.templates import read_templates
from deployments.model.tokenizer import Tokenizer, TokenizerConfig
from deployments.model.tokenizer_files import load_tokenizer


@dataclass(frozen=True)
class Model:
    """Everything about a model except its weights."""

    spec: ModelSpec
    family: Family
    config: ModelConfig
    library: PromptLibrary | None
    """The library that holds the vocabulary, if the model's own files do not."""
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """The spellings of the tokens that the tokenizer's config names, such as `eos_token`."""
    templates: dict[str, str]

    def with_spec(self, spec: ModelSpec) -> "Model":
        """For a spec that names the same files and the same family."""
        return replace(self, spec=spec)

    @property
    def is_rendered_by_library(self) -> bool:
        return self.library is not None and not self.spec.chat_template

    @cached_property
    def template_text(self) -> str:
        return "\n".join(self.templates.values())

    @cached_property
    def calls(self) -> Calls:
        """The call syntax that this model writes, which may be a variant of its family's."""
        variants = self.family.call_variants
        return next((variants[clue] for clue in variants if clue in self.template_text), self.family.calls)

    @cached_property
    def property_order(self) -> PropertyOrder:
        orders = self.family.property_orders
        return next((orders[clue] for clue in orders if clue in self.template_text), "declared")

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The tokens that are recognised by id: special tokens, and the family's markers that are single tokens."""
        tokenizer, markers = self.tokenizer, self.family.markers
        return {
            spelling: token_id
            for spelling, token_id in tokenizer.added.items()
            if (token_id in tokenizer.special_ids or spelling in markers) and spelling not in self.family.inner_tokens
        }

    @cached_property
    def control_spellings(self) -> dict[int, str]:
        return {token_id: spelling for spelling, token_id in self.control_tokens.items()}

    def vocabulary(self) -> list[bytes]:
        return [self.tokenizer.token_bytes(token) for token in range(min(self.vocabulary_size, self.tokenizer.size))]

    @property
    def vocabulary_size(self) -> int:
        """How many ids the model can read and write. Often more than the tokenizer uses."""
        return int(self.config.text.get("vocab_size") or self.tokenizer.size)


def load_model(spec: ModelSpec, like: Model | None = None) -> Model:
    """`like` is the same model with another family. Its tokenizer is used again, if it can be."""
    folder = small_files(spec.tokenizer)
    tokenizer_config = TokenizerConfig(folder)
    family = read_description(spec.description) if spec.description else FAMILIES[spec.family]
    config = ModelConfig(small_files(spec.source), spec.engine_args)
    end_ids, library = {token_id for token_id, _ in config.eos_token_ids()}, family.library
    if library and end_ids and not end_ids & library.end_ids:
        library = None
    if like and like.library == library:
        tokenizer = like.tokenizer
    else:
        tokenizer = pkgutil.resolve_name(library.tokenizer)() if library else load_tokenizer(folder, tokenizer_config)
    return Model(
        spec=spec,
        family=family,
        config=config,
        library=library,
        tokenizer=tokenizer,
        named_tokens=tokenizer_config.named,
        templates={"default": spec.chat_template} if spec.chat_template else read_templates(folder),
    )
