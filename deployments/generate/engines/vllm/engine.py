"""Starts vLLM, runs jobs on it, and stops it."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from vllm import PoolingParams, RequestOutput, SamplingParams, envs
from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector

from deployments.contracts.capacity import Capacity
from deployments.contracts.errors import BatonError, EngineDead, InvalidRequest, SettingsError, Unavailable
from deployments.contracts.model import Location
from deployments.contracts.prompt import Sequence
from deployments.contracts.request import Decoding, Sampling
from deployments.contracts.steps import Step
from deployments.contracts.token_ids import pack_ids
from deployments.generate.engines.base import DEAD, EngineLoad, Job
from deployments.generate.engines.vllm.block_hashes import BlockHasher
from deployments.generate.engines.vllm.config import USAGE_CONTEXT, engine_args, engine_config
from deployments.generate.engines.vllm.grammars import CheckedGrammars
from deployments.generate.engines.vllm.handshakes import capacity_of, recorded_handshakes
from deployments.generate.engines.vllm.images import ImageInputs
from deployments.generate.engines.vllm.jobs import params_of, pooled_step_of, pooling_params_of, step_of
from deployments.generate.engines.vllm.logs import cause_of_failed_start, configure_logging
from deployments.generate.engines.vllm.prompts import PackedInputProcessor, prompt_of
from deployments.generate.engines.vllm.stats import OFFLOADING_CONNECTOR, SchedulerStatsLogger
from deployments.generate.engines.vocabulary_file import needs_vocabulary_file, write_vocabulary
from deployments.model.files import adapter_folder
from deployments.model.loading import Model

logger = logging.getLogger("ray.serve")


@contextmanager
def _own_errors() -> Iterator[None]:
    """Convert vLLM's exceptions to Baton's, because the other stages may not have vLLM installed."""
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
        self._pooling = model.spec.pooling
        self._adapter_numbers = count(len(model.spec.adapters) + 1)
        self._cores: list[SchedulerStatsLogger] = []
        self._adapters = {
            name: LoRARequest(name, number, str(adapter_folder(location)))
            for number, (name, location) in enumerate(model.spec.adapters.items(), start=1)
        }
        with ExitStack() as closing, recorded_handshakes() as self._handshakes:
            self._llm = self._start(model, closing)
            self._closing = closing.pop_all()
        self._hasher = BlockHasher.for_cores([handshake.prefix_hash_config for handshake in self._handshakes])
        self._grammars = CheckedGrammars(self._llm.model_config, self._llm.tokenizer)
        self._images = ImageInputs(model, self._llm.renderer) if model.spec.vision else None

    def _start(self, model: Model, closing: ExitStack) -> AsyncLLM:
        tokenizer = model.spec.tokenizer
        if needs_vocabulary_file(model):
            tokenizer = Location(closing.enter_context(tempfile.TemporaryDirectory(prefix="baton-vocabulary-")))
            write_vocabulary(model, Path(tokenizer.path))
        arguments = engine_args(model.spec, tokenizer)
        configure_logging(arguments)
        config = engine_config(arguments)
        try:
            llm = AsyncLLM.from_vllm_config(
                config,
                usage_context=USAGE_CONTEXT,
                stat_loggers=[self._follow_core],
                enable_log_requests=arguments.enable_log_requests,
                aggregate_engine_logging=arguments.aggregate_engine_logging,
                disable_log_stats=arguments.disable_log_stats,
            )
        except RuntimeError as error:
            raise SettingsError(cause_of_failed_start() or str(error)) from None
        closing.callback(llm.shutdown, timeout=config.shutdown_timeout or None)  # With 0 it is killed at once.
        return llm

    def _follow_core(self, config: VllmConfig, index: int) -> SchedulerStatsLogger:
        self._cores.append(SchedulerStatsLogger(config, index))
        return self._cores[-1]

    async def prepare(self) -> None:
        await self._llm.reset_mm_cache()  # It holds the dummy images from memory profiling.
        self._llm.input_processor = PackedInputProcessor(self._llm.vllm_config, self._llm.renderer)
        for name, adapter in self._adapters.items():
            try:
                await self._llm.add_lora(adapter)  # If it failed at its first request, it would end the engine.
            except Exception as error:  # The engine's own class does not cross the process.
                raise SettingsError(f"The adapter {name!r} cannot be loaded: {error}") from None
        self._tasks = await self._llm.get_supported_tasks()
        if (transfer := self._llm.vllm_config.kv_transfer_config) and transfer.has_connector(OFFLOADING_CONNECTOR):
            await asyncio.gather(*map(self._take_first_step, range(len(self._cores))))
        self._closing.callback(asyncio.create_task(self._log_throughput()).cancel)

    async def _take_first_step(self, rank: int) -> None:
        """Generate one token, because a core reports the size of its host tier only with its first step."""
        sequence = Sequence(choice=0, packed_prompt=pack_ids([0]), max_tokens=1)
        async with self.run(Job(sequence, Sampling(), Decoding(), frozenset(), rank=rank)) as steps:
            await anext(steps)

    async def _log_throughput(self) -> None:
        while True:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._llm.do_log_stats()

    def capacities(self) -> list[Capacity]:
        if self._pooling or not self._llm.vllm_config.cache_config.enable_prefix_caching:
            return []
        ranks = zip(self._handshakes, self._cores, strict=True)
        return [capacity for handshake, core in ranks if (capacity := capacity_of(handshake, core.host_tokens))]

    def max_sequences(self) -> int:
        return self._llm.vllm_config.scheduler_config.max_num_seqs * len(self._handshakes)

    def reload_seconds(self, rank: int) -> float:
        return self._cores[rank].reload_seconds

    async def add_adapter(self, name: str, folder: Path) -> None:
        if not self._llm.vllm_config.lora_config:
            raise InvalidRequest("The model needs `enable_lora` in its `engine_args` for that.")
        adapter = LoRARequest(name, next(self._adapter_numbers), str(folder))
        try:
            await self._llm.add_lora(adapter)
        except Exception as error:  # As in `prepare`.
            self.check_health()
            raise InvalidRequest(f"The adapter cannot be loaded: {error}") from None
        self._adapters[name] = adapter

    async def _params(self, job: Job) -> SamplingParams | PoolingParams:
        if self._pooling:
            return pooling_params_of(job, self._pooling)
        return params_of(job, await self._grammars.check(job.grammar) if job.grammar else None)

    async def check(self, job: Job) -> None:
        """vLLM's limits on its own queue are left to `run`, because they depend on the moment and not on the job."""
        self.check_health()
        adapter = self._adapters.get(job.adapter or "")
        with _own_errors():
            params = await self._params(job)
            # `add_request` makes this one check itself, and leaves the others to the input processor.
            if (
                job.score_prompt
                and job.prompt_alternatives
                and self._llm.vllm_config.cache_config.kv_sharing_fast_prefill
            ):
                raise VLLMValidationError("With kv_sharing_fast_prefill, vLLM cannot score a prompt's tokens.")
            prompt = await prompt_of(job, adapter, hasher=None)
            if job.images and self._images:
                prompt |= await self._images.of(job, has_data=False)
            self._llm.input_processor.process_inputs(
                "check", prompt, params, self._tasks, lora_request=adapter, data_parallel_rank=job.rank
            )

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        self.check_health()
        request_id, adapter = uuid.uuid4().hex, self._adapters.get(job.adapter or "")
        try:
            # `AsyncLLM.generate` does the same, but does not signal that a request has passed validation until its
            # first token.
            with _own_errors():
                params = await self._params(job)
                prompt = await prompt_of(job, adapter, self._hasher)
                if job.images and self._images:
                    prompt |= await self._images.of(job) | {"mark_sent": partial(self._images.mark_sent, job)}
                outputs = await self._llm.add_request(
                    request_id,
                    prompt,
                    params,
                    lora_request=adapter,
                    trace_headers=job.trace or None,
                    priority=job.decoding.priority,
                    data_parallel_rank=job.rank,
                    # The grammar covers the reasoning too. With a `reasoning_parser`, it would begin only after it.
                    reasoning_ended=True,
                )
            del prompt  # It would keep the tensors for as long as the reply runs.
            yield self._steps(job, outputs)
        finally:
            if not self._llm.errored:
                await self._llm.abort(request_id)  # Nothing is sent to the engine if the request has finished.

    def running(self) -> int:
        return self._llm.get_num_unfinished_requests()

    def load(self) -> EngineLoad:
        if not (unfinished := self.running()):
            return EngineLoad(0, 0)  # An idle engine does not report.
        latest = [core.latest for core in self._cores]
        waiting = min(sum(stats.num_waiting_reqs + stats.num_skipped_waiting_reqs for stats in latest), unfinished)
        return EngineLoad(unfinished - waiting, waiting, max(stats.kv_cache_usage for stats in latest))

    def passes(self) -> int:
        return sum(core.passes for core in self._cores)

    def check_health(self) -> None:
        if self._llm.errored:
            raise EngineDead(DEAD)

    def close(self) -> None:
        self._closing.close()

    async def _steps(self, job: Job, outputs: RequestOutputCollector) -> AsyncIterator[Step]:
        finished = False
        while not finished:
            with _own_errors():
                result = outputs.get_nowait() or await outputs.get()
            finished = result.finished
            yield step_of(job, result) if isinstance(result, RequestOutput) else pooled_step_of(job, result)
