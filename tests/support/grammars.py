"""Trying a model's grammar on tokens."""

import random
import weakref

import torch

from deployments.contracts.steps import Step
from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.matcher import MatcherFactory
from deployments.generate.stop_tokens import end_token_ids
from deployments.postprocess.choice import Choice
from deployments.postprocess.parsed import gather
from tests.support.jobs import job

# With a thread for each core, masking is several times slower whenever another test's process keeps one busy.
torch.set_num_threads(1)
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


def random_reply(model, prompt, seed):
    """What a model with no opinion would write under the grammar."""
    chance, follower, end_ids = random.Random(seed), matcher(model, prompt), end_token_ids(model)
    token_ids = []
    while not token_ids or token_ids[-1] not in end_ids:
        allowed = (follower.restricted(torch.zeros(model.vocabulary_size)) == 0).nonzero().flatten()
        token_ids.append(int(allowed[chance.randrange(len(allowed))]))
        follower.accept(token_ids[-1])
        assert len(token_ids) < 3000
    events = Choice(model, prompt, prompt.sequences[0]).feed(Step(0, token_ids, "stop")).events
    return gather(events, events[-1].reason)
