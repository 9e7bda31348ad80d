"""The stop set, computed here for every API and every engine."""

from deployments.contracts.request import Decoding
from deployments.model.loading import Model


def end_token_ids(model: Model) -> list[int]:
    """Every id that any of the model's files or its family names as an end, the usual end of a turn first.

    No single file can be trusted: Kimi's `config.json` and tokenizer name only `[EOS]`, while its turns end
    with `<|im_end|>`.
    """
    added = model.tokenizer.added
    spellings = [*model.family.end_tokens, model.named_tokens.get("eos_token")]
    token_ids = [added[spelling] for spelling in spellings if spelling in added]
    return list(dict.fromkeys([*token_ids, *sorted(model.config.eos_token_ids())]))


def stop_token_ids(end_ids: list[int], decoding: Decoding) -> frozenset[int]:
    return frozenset(decoding.stop_token_ids if decoding.ignore_eos else [*end_ids, *decoding.stop_token_ids])
