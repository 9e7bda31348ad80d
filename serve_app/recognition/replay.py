"""Feeds a model's output, given as text, to its parser as a server would: with control tokens apart from the text."""

import re
from collections.abc import Callable

from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import FinishReason
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model
from deployments.postprocess.parsed import Parsed, gather
from deployments.postprocess.parser import Parser
from deployments.preprocess.trie_regex import trie_pattern


def split_at_tokens(model: Model, output: str) -> list[str]:
    """Texts at the even places, and added tokens between them."""
    return re.split(f"({trie_pattern(token for token in model.tokenizer.added if token in output)})", output)


def parse_output(
    model: Model, prompt: Prompt, output: str, size: int, ending: FinishReason, salt: Callable[[], bytes] = bytes
) -> Parsed:
    """The text is fed `size` characters at a time, up to the first end token."""
    parser, end_ids = Parser(model.family, prompt, model.control_tokens, salt), end_token_ids(model)
    for place, part in enumerate(split_at_tokens(model, output)):
        if place % 2 and model.tokenizer.added[part] in end_ids:
            ending = "stop"
            break
        if place % 2 and part in model.control_tokens:
            parser.feed_token(part)
        else:
            for start in range(0, len(part), size):
                parser.feed(part[start : start + size])
    reason = parser.finish(ending)
    return gather(parser.take(), reason)
