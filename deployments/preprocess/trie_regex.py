"""Builds a regular expression that finds any of many strings quickly."""

import re
from collections.abc import Iterable


def trie_pattern(words: Iterable[str]) -> str:
    """A pattern that matches the longest of the words. It is a trie, so its speed does not depend on their number."""
    tails: dict[str, list[str]] = {}
    for word in words:
        tails.setdefault(word[:1], []).append(word[1:])
    may_end = tails.pop("", None) is not None
    if not tails:
        return "" if may_end else "(?!)"
    branches = "|".join(re.escape(head) + trie_pattern(rest) for head, rest in tails.items())
    return f"(?:{branches})?" if may_end else f"(?:{branches})" if len(tails) > 1 else branches
