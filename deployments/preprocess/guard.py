"""Keeps a control token that a client spells out, such as `<|im_end|>`, from being tokenized as that token.

Before rendering, a guard character is inserted into each such spelling. The tokenizer then finds only the markers that
the template wrote. The guards are removed as the text between those markers is encoded.
"""

import re
from collections.abc import Iterable
from typing import Any

from deployments.preprocess.trie_regex import trie_pattern

GUARD = "\udbff"
"""The guard character. It is a lone surrogate, which `read_json` has removed from every client's text."""


class Guard:
    """Inserts the guard character into every occurrence of a set of spellings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        words = {word for word in spellings if len(word) > 1}
        # Only the first character is consumed, so that spellings which overlap are all found.
        firsts = {word[0] for word in words}
        self._spelled = re.compile(
            "|".join(f"{re.escape(c)}(?={trie_pattern(w[1:] for w in words if w[0] == c)})" for c in firsts) or "(?!)"
        )
        self._beginnings = {word[:end] for word in words for end in range(1, len(word))}
        self._longest = max(map(len, words), default=0)
        self._firsts = frozenset(firsts)

    def text(self, text: str) -> str:
        if not any(map(text.__contains__, self._firsts)):
            return text
        text = self._spelled.sub(lambda found: found[0] + GUARD, text)
        # If the text ends with the start of a spelling, what the template writes next could complete it.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start] in self._firsts and text[start:end] in self._beginnings:
                return text[:end] + GUARD + text[end:]
        return text

    def value(self, value: Any) -> Any:
        """Guard every string in a JSON value, keys too."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")
