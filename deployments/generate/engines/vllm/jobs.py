"""Converts a job to vLLM's request, and vLLM's outputs to steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from vllm import PoolingParams, PoolingRequestOutput, RequestOutput, SamplingParams
from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from deployments.contracts.errors import BatonError, EngineDead, Unavailable
from deployments.contracts.model import Pooling
from deployments.contracts.steps import LOWEST_LOGPROB, FinishReason, PooledStep, Score, Step
from deployments.generate.engines.base import DEAD, Job
from deployments.generate.engines.vllm.grammars import ParamsWithCheckedGrammar

_REASONS: dict[str | None, FinishReason | None] = {None: None, "stop": "stop", "length": "length"}


def params_of(job: Job, grammar: StructuredOutputsParams | None) -> SamplingParams:
    sequence, decoding = job.sequence, job.decoding
    done = len(sequence.generated_ids)
    params = ParamsWithCheckedGrammar(
        **msgspec.structs.asdict(job.sampling),
        seed=sequence.seed,
        max_tokens=sequence.max_tokens - done,
        min_tokens=max(0, min(decoding.min_tokens, sequence.max_tokens) - done),
        stop_token_ids=sorted(job.stop_token_ids),
        ignore_eos=True,  # Or vLLM would add ids of its own to the stop set.
        logit_bias=job.bias_with_past_penalties() or None,
        allowed_token_ids=decoding.allowed_token_ids,
        logprobs=decoding.logprobs,
        prompt_logprobs=job.prompt_alternatives if job.score_prompt else None,
        structured_outputs=grammar,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )
    params._bad_words_token_ids = decoding.bad_token_ids  # vLLM would tokenize the words on the event loop.
    return params


def pooling_params_of(job: Job, pooling: Pooling) -> PoolingParams:
    """Ingress applies the activation, in the same way for every engine."""
    second = job.sequence.second_text
    return PoolingParams(
        task="embed" if pooling.task == "embed" else "classify",
        use_activation=False,
        extra_kwargs={"compressed_token_type_ids": second} if second else None,
    )


def pooled_step_of(job: Job, result: PoolingRequestOutput[Any]) -> PooledStep:
    if not (vector := result.outputs.data.float().numpy().tobytes()):  # The engine got SIGTERM, as in `step_of`.
        raise EngineDead(DEAD)
    return PooledStep(job.sequence.choice, [], "stop", result.num_cached_tokens or 0, vector=vector)


def step_of(job: Job, result: RequestOutput) -> Step:
    output = result.outputs[0]
    if output.finish_reason == "abort":
        # Baton never reads the output of a request that it aborted itself, so this means that the engine got SIGTERM.
        raise EngineDead(DEAD)
    if output.finish_reason == "error" and job.images:
        # The engine's process lacked an image that it was thought to have. vLLM has noted that for the next attempt.
        raise Unavailable("The engine could not read the prompt's images.")
    if output.finish_reason not in _REASONS:
        raise BatonError(f"The engine ended the reply early, with the reason {output.finish_reason!r}.")
    step = Step(
        job.sequence.choice, list(output.token_ids), _REASONS[output.finish_reason], result.num_cached_tokens or 0
    )
    if job.decoding.logprobs is not None:
        step.scores = _scores(step.token_ids, output.logprobs or [], job.decoding.logprobs)
    if result.prompt_logprobs:
        step.prompt_scores = _scores(job.sequence.prompt_ids[1:], result.prompt_logprobs[1:], job.prompt_alternatives)
    return step


def _scores(token_ids: list[int], rows: Iterable[Mapping[int, Logprob] | None], alternatives: int) -> list[Score]:
    """Convert vLLM's logprobs. Each row holds the top tokens, and the actual token even if it is not among them."""
    scores = []
    for token_id, row in zip(token_ids, rows, strict=True):
        logprobs = {other: max(LOWEST_LOGPROB, entry.logprob) for other, entry in (row or {}).items()}
        top = sorted(logprobs.items(), key=lambda pair: -pair[1])
        scores.append(Score(logprobs[token_id], top[:alternatives]))
    return scores
