"""Finds the markers around a model's reasoning."""

import re

from deployments.families.base import Reasoning
from deployments.model.loading import Model
from serve_app.recognition.pieces import Splitter, common_start, marker_tokens, trimmed
from serve_app.recognition.turns import TEXT, THOUGHT, Turns, turn

_TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{1,40}\]|◁/?\w{1,40}▷")
_SPLIT_AT = re.compile(r"""split\((['"])([^'"\\]{3,60})\1""")
_ABOUT_REASONING = re.compile("think|thought|reasoning|inner", re.IGNORECASE)
_OPENING_WORDS = (("END", "START"), ("END", "BEGIN"), ("end", "start"), ("end", "begin"), ("suffix", "prefix"))


def written_reasoning(asked: str, answered: str, splitter: Splitter, added: dict[str, int]) -> Reasoning | None:
    """The markers on both sides of the reasoning in a turn, if the template writes it back."""
    before, thought, after = answered.partition(THOUGHT)
    own = before.removeprefix(asked).strip() if before.startswith(asked) else ""
    opening, closing = trimmed(splitter.split(own or before)), trimmed(splitter.split(after))
    if not (thought and opening and closing):
        return None
    if len(opening) > 1 and opening[-1].isalpha() and marker_tokens(added, opening[-2]) == [opening[-2]]:
        return Reasoning(opening[-2], closing[0], label=opening[-1])
    return Reasoning(own or opening[-1], closing[0])


def mentioned_reasoning(model: Model, prompt: str) -> Reasoning | None:
    """A pair of markers such as `<think>` and `</think>` that the template names, if only to strip them."""
    tags = dict.fromkeys(_TAG.findall(f"{prompt} {model.template_text}"))
    known = tags.keys() | model.tokenizer.added.keys()
    for tag in filter(_ABOUT_REASONING.search, tags):
        if "/" in tag:
            return Reasoning(tag.replace("/", "", 1), tag)
        if (closer := f"{tag[0]}/{tag[1:]}") in known and prompt.rstrip().endswith(tag):
            return Reasoning(tag, closer)
        for closing, opening in _OPENING_WORDS:
            if closing in tag and (opener := tag.replace(closing, opening)) in known:
                return Reasoning(opener, tag)
    return None


def stripped_reasoning(model: Model, turns: Turns) -> Reasoning | None:
    """A closer of any spelling, up to which the template cuts a past answer off, if the prompt has the opener."""
    opener = turns.asked.removeprefix(common_start(turns.asked, turns.answered(turn([], TEXT)))).strip()
    for _, closer in _SPLIT_AT.findall(model.template_text) if opener else ():
        kept = turns.answered(turn([], THOUGHT + closer + TEXT))
        if TEXT in kept and THOUGHT not in kept:
            return Reasoning(opener, closer)
    return None
