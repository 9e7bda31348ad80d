"""Writes a vocabulary as a `tokenizer.json`, for an engine that needs each token's bytes but never encodes text."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model


def needs_vocabulary_file(model: Model) -> bool:
    """Whether vLLM, which compiles grammars with a tokenizer of its own, gets this file instead of the model's.

    For Kimi it would need the repository's code. It reads `tekken.json` only beside weights in Mistral's format, or
    with the `tokenizer_mode` that Mistral's model cards recommend, in which it reads no `tokenizer.json`.
    """
    if model.spec.engine_args.get("tokenizer_mode") == "mistral":
        return False
    return not {"tokenizer.json", "vocab.json"} & set(model.tokenizer.files)


def write_vocabulary(model: Model, folder: Path) -> None:
    """Every id keeps its bytes. There are no merges, so the file would encode text one byte at a time."""
    tokenizer = model.tokenizer
    added = {token_id: spelling for spelling, token_id in tokenizer.added.items()}
    vocabulary = {added.get(token) or tokenizer.spelling(token): token for token in range(tokenizer.size)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [tokenizers.AddedToken(added[i], special=i in tokenizer.special_ids, normalized=False) for i in sorted(added)]
    )
    backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": added[end_token_ids(model)[0]], **model.named_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
