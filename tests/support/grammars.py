"""Trying a model's grammar on tokens."""

import weakref

import torch

from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.matcher import MatcherFactory
from deployments.generate.stop_tokens import end_token_ids
from tests.support.jobs import job

_compilers = weakref.WeakKeyDictionary()


def matcher(model, prompt):
    if model.tokenizer not in _compilers:
        _compilers[model.tokenizer] = MatcherFactory(model)
    return _compilers[model.tokenizer].matcher(build_grammar(model, prompt), job([0]))


def refusal(model, prompt, token_ids):
    """The text up to and with the first token that the grammar's masks forbid, or None."""
    follower = matcher(model, prompt)
    for place, token in enumerate(token_ids):
        if follower.restricted(torch.zeros(model.vocabulary_size))[token] < 0:
            return model.tokenizer.decode(token_ids[: place + 1])
        follower.accept(token)
    return None


def accepts(model, prompt, text):
    return refusal(model, prompt, model.tokenizer.encode(text) + end_token_ids(model)[:1]) is None
