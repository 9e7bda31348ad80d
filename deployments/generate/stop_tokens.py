"""Computes the set of stop tokens, in one place for every API and every engine."""

from deployments.contracts.request import Decoding
from deployments.model.loading import Model


def end_token_sources(model: Model) -> dict[int, list[str]]:
    """Map each end token's id to the files, or the family, that list it. The usual end of a turn comes first.

    No single file can be trusted: Kimi's `config.json` and tokenizer name only `[EOS]`, while its turns end with
    `<|im_end|>`.
    """
    added = model.tokenizer.added
    named = [(added[token], f"the family {model.family.name}") for token in model.family.end_tokens if token in added]
    if (eos := model.named_tokens.get("eos_token")) in added:
        named.append((added[eos], "the tokenizer's eos_token"))
    sources: dict[int, list[str]] = {}
    for token_id, source in (*named, *model.config.eos_token_ids()):
        sources.setdefault(token_id, []).append(source)
    return sources


def end_token_ids(model: Model) -> list[int]:
    return list(end_token_sources(model))


def stop_token_ids(end_ids: list[int], decoding: Decoding) -> frozenset[int]:
    return frozenset(decoding.stop_token_ids if decoding.ignore_eos else [*end_ids, *decoding.stop_token_ids])
