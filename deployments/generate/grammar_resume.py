"""Resumes a constrained reply on an engine whose grammars can only start at the beginning, as vLLM's do.

The engine runs without a grammar. A matcher in this process, advanced past the tokens already generated, checks each
new token. A token that the grammar rejects is discarded with all after it, and that one position is sampled again from
the allowed tokens. No earlier token is generated again, and a reply that is never resumed does not pay for this.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.steps import Step
from deployments.generate.engines.base import MAX_LISTED_IDS, Engine, Job

if TYPE_CHECKING:
    from deployments.generate.grammar.matcher import Matcher

_BANNED = -100.0
_MAX_BANS = 16


def _after(job: Job, token_ids: list[int]) -> Job:
    return replace(job, grammar=None, sequence=structs.replace(job.sequence, generated_ids=list(token_ids)))


def _one_token(job: Job, allowed_ids: list[int], rejected: list[int]) -> Job:
    """A job that samples one position again, restricted to the tokens that the grammar allows.

    If they are too many to list, as inside a string, the tokens that were sampled and rejected are banned instead.
    """
    decoding = job.decoding
    if decoding.allowed_token_ids is not None:
        allowed_ids = sorted(set(allowed_ids) & set(decoding.allowed_token_ids))
    if len(job.sequence.generated_ids) < decoding.min_tokens and set(allowed_ids) <= job.stop_token_ids:
        decoding = structs.replace(decoding, min_tokens=0)  # The grammar wins, as it does inside vLLM.
    if not allowed_ids or len(rejected) > _MAX_BANS + 1:
        raise InvalidRequest("The grammar and the sampling settings leave no token to draw.")
    if len(allowed_ids) <= MAX_LISTED_IDS or len(rejected) > _MAX_BANS:
        decoding = structs.replace(decoding, allowed_token_ids=allowed_ids[:MAX_LISTED_IDS])
    else:
        decoding = structs.replace(decoding, logit_bias=decoding.logit_bias | dict.fromkeys(rejected, _BANNED))
    limit = len(job.sequence.generated_ids) + 1
    return replace(job, decoding=decoding, sequence=structs.replace(job.sequence, max_tokens=limit))


async def _checked(engine: Engine, job: Job, matcher: "Matcher") -> AsyncGenerator[Step]:
    token_ids = list(job.sequence.generated_ids)
    rejected: list[int] = []
    while True:
        attempt = _after(job, token_ids)
        async with engine.run(_one_token(attempt, matcher.allowed_ids(), rejected) if rejected else attempt) as steps:
            async for step in steps:
                count = next(
                    (n for n, token in enumerate(step.token_ids) if not matcher.try_accept(token)), len(step.token_ids)
                )
                if good := step.token_ids[:count]:
                    token_ids += good
                    rejected = []
                    finish = job.finish_reason(good[-1], len(token_ids))
                    yield structs.replace(
                        step, token_ids=good, scores=step.scores and step.scores[:count], finish=finish
                    )
                    if finish:
                        return
                if count < len(step.token_ids):
                    rejected.append(step.token_ids[count])
                    break


@asynccontextmanager
async def resume_with_grammar(engine: Engine, job: Job, matcher: "Matcher") -> AsyncIterator[AsyncIterator[Step]]:
    engine.check_health()
    async with aclosing(_checked(engine, job, matcher)) as steps:
        yield steps
