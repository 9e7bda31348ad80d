"""The production engine: vLLM's `AsyncLLM`, with token ids in and out."""

import dataclasses
import difflib
import logging
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, get_args

import msgspec
import prometheus_client
from pydantic import TypeAdapter
from vllm import AsyncEngineArgs, RequestOutput, SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMValidationError
from vllm.inputs import TokensInput, TokensPrompt
from vllm.logprobs import Logprob
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector

from deployments.contracts.errors import BatonError, EngineDead, InvalidRequest, SettingsError, Unavailable
from deployments.contracts.model import Location, ModelSpec
from deployments.contracts.steps import LOWEST_LOGPROB, FinishReason, Score, Step
from deployments.generate.engines.arguments import VllmArgs
from deployments.generate.engines.base import DEAD, Job, Load
from deployments.generate.engines.vocabulary_file import write_vocabulary
from deployments.model.files import adapter_folder
from deployments.model.loading import Model
from deployments.telemetry import tracing

logger = logging.getLogger("ray.serve")

_REASONS: dict[str | None, FinishReason | None] = {None: None, "stop": "stop", "length": "length"}


def _as_field(value: Any, annotation: Any) -> Any:
    """A mapping becomes the config class that its field wants, as JSON does on vLLM's command line."""
    for kind in get_args(annotation) or (annotation,):
        if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return TypeAdapter(kind).validate_python(value)
    return value


def check_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Gives the types of all that vLLM knows."""
    known = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    for key in spec.engine_args.keys() - known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise SettingsError(f"engine_args.{key} is not an argument of vLLM. The nearest is {nearest}.")
    return known


def _engine_args(spec: ModelSpec, tokenizer: Location) -> AsyncEngineArgs:
    known = check_arguments(spec)
    defaults: dict[str, Any] = {
        "served_model_name": spec.name,
        "scheduling_policy": "priority",  # With equal priorities it is first come, first served.
        "language_model_only": True,  # Baton sends no images, so a vision tower would only take memory.
    }
    if VllmArgs.model_validate(spec.engine_args).gpus > 1:
        # Left unset inside a Ray actor, vLLM would ask Ray for GPUs that the replica already holds.
        defaults["distributed_executor_backend"] = "mp"
    if endpoint := tracing.endpoint():
        defaults["otlp_traces_endpoint"] = endpoint
        if "otlp_traces_endpoint" not in spec.engine_args:
            os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"  # vLLM would speak gRPC to it.
    given = {key: _as_field(value, known[key]) for key, value in spec.engine_args.items()}
    agreed: dict[str, Any] = {
        "model": spec.source.path,
        "revision": spec.source.commit,
        "tokenizer": tokenizer.path,
        "tokenizer_revision": tokenizer.commit,
        "max_model_len": spec.max_model_len,
    }
    return AsyncEngineArgs(**defaults | given | agreed)


def _prompt(job: Job) -> TokensInput | TokensPrompt:
    token_ids = job.sequence.prompt_ids + job.sequence.generated_ids
    # vLLM checks a grammar on this loop, unless the prompt has no `type`: that kind it prepares in a thread.
    prompt: TokensInput | TokensPrompt
    prompt = (
        TokensPrompt(prompt_token_ids=token_ids)
        if job.grammar
        else TokensInput(type="token", prompt_token_ids=token_ids)
    )
    if job.decoding.cache_salt:
        prompt["cache_salt"] = job.decoding.cache_salt
    return prompt


def _sampling_params(job: Job) -> SamplingParams:
    sequence, decoding = job.sequence, job.decoding
    done = len(sequence.generated_ids)
    return SamplingParams(
        **msgspec.structs.asdict(job.sampling),
        seed=sequence.seed,
        max_tokens=sequence.max_tokens - done,
        min_tokens=max(0, min(decoding.min_tokens, sequence.max_tokens) - done),
        stop_token_ids=sorted(job.stop_token_ids),
        ignore_eos=True,  # Or vLLM would add ids of its own to the stop set.
        logit_bias=job.bias_with_past_penalties() or None,
        allowed_token_ids=decoding.allowed_token_ids,
        logprobs=decoding.logprobs,
        prompt_logprobs=decoding.logprobs if job.score_prompt else None,
        structured_outputs=StructuredOutputsParams(structural_tag=job.grammar) if job.grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _scores(token_ids: list[int], rows: Iterable[Mapping[int, Logprob] | None], job: Job) -> list[Score]:
    """Each row holds the likeliest tokens, and the actual one even if it is not among them."""
    scores = []
    for token_id, row in zip(token_ids, rows, strict=True):
        logprobs = {other: max(LOWEST_LOGPROB, entry.logprob) for other, entry in (row or {}).items()}
        top = sorted(logprobs.items(), key=lambda pair: -pair[1])
        scores.append(Score(logprobs[token_id], top[: job.decoding.logprobs]))
    return scores


@contextmanager
def _own_errors() -> Iterator[None]:
    """Other stages may lack vLLM, so none of its errors leaves the replica."""
    try:
        yield
    except VLLMClientError as error:
        raise InvalidRequest(str(error), error.parameter if isinstance(error, VLLMValidationError) else None) from None
    except GracefulHTTPError as error:
        raise Unavailable(str(error)) from None
    except EngineDeadError:
        raise EngineDead(DEAD) from None
    except Exception:
        logger.exception("vLLM failed a request.")
        raise BatonError("The engine failed while generating the reply.") from None


class VllmEngine:
    resumes_grammars = False

    def __init__(self, model: Model) -> None:
        with ExitStack() as temporary:
            self._start(model, temporary)
            self._temporary = temporary.pop_all()

    def _start(self, model: Model, temporary: ExitStack) -> None:
        tokenizer = model.spec.tokenizer
        if not {"tokenizer.json", "vocab.json"} & set(model.tokenizer.files):
            # vLLM compiles grammars with a tokenizer of its own. For Kimi it would need the repository's code.
            tokenizer = Location(temporary.enter_context(tempfile.TemporaryDirectory(prefix="baton-vocabulary-")))
            write_vocabulary(model, Path(tokenizer.path))
        self._adapters = {
            name: LoRARequest(name, number, str(adapter_folder(location)))
            for number, (name, location) in enumerate(model.spec.adapters.items(), start=1)
        }
        self._llm = AsyncLLM.from_engine_args(_engine_args(model.spec, tokenizer))

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        self.check_health()
        prompt = _prompt(job)
        request_id = uuid.uuid4().hex
        try:
            # `generate` would do the same, but gives no sign between validation and the first token.
            with _own_errors():
                params = _sampling_params(job)
                outputs = await self._llm.add_request(
                    request_id,
                    prompt,
                    params,
                    lora_request=self._adapters.get(job.adapter or ""),
                    trace_headers=job.trace or None,
                    priority=job.decoding.priority,
                )
            yield self._steps(job, outputs)
        finally:
            if not self._llm.errored:
                await self._llm.abort(request_id)  # Nothing is sent to the engine if the request has finished.

    def running(self) -> int:
        return int(self._llm.get_num_unfinished_requests())

    def load(self) -> Load:
        """From vLLM's own gauges, which stand still while it is idle and are absent with `disable_log_stats`."""
        unfinished = self.running()
        names = ["vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
        found = prometheus_client.REGISTRY.restricted_registry(names).collect() if unfinished else ()
        values = {family.name: [sample.value for sample in family.samples] for family in found}
        waiting = min(sum(values.get(names[0], ())), unfinished)
        return Load(unfinished - waiting, waiting, max(values.get(names[1], ()), default=0))

    def passes(self) -> int:
        return 0  # It tells of none. A pass that only reads prompts shows no progress.

    def check_health(self) -> None:
        if self._llm.errored:
            raise EngineDead(DEAD)

    def close(self) -> None:
        with self._temporary:
            self._llm.shutdown()

    async def _steps(self, job: Job, outputs: RequestOutputCollector) -> AsyncIterator[Step]:
        finished = False
        while not finished:
            with _own_errors():
                result = outputs.get_nowait() or await outputs.get()
            assert isinstance(result, RequestOutput)
            output, finished = result.outputs[0], result.finished
            if output.finish_reason not in _REASONS:
                raise BatonError(f"The engine ended the reply early, with the reason {output.finish_reason!r}.")
            step = Step(
                job.sequence.choice,
                list(output.token_ids),
                _REASONS[output.finish_reason],
                result.num_cached_tokens or 0,
            )
            if job.decoding.logprobs is not None:
                step.scores = _scores(step.token_ids, output.logprobs or [], job)
            if result.prompt_logprobs:
                step.prompt_scores = _scores(job.sequence.prompt_ids[1:], result.prompt_logprobs[1:], job)
            yield step
