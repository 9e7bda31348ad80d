"""The Transformers engine: a thread that runs the model, and the queues between it and the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from deployments.contracts.capacity import Capacity
from deployments.contracts.errors import BatonError, EngineDead, InvalidRequest
from deployments.contracts.steps import Step
from deployments.generate.engines.arguments import TransformersArgs
from deployments.generate.engines.base import DEAD, NO_ADAPTERS, EngineLoad, Job
from deployments.generate.engines.transformers.images import SequenceImages, Tower
from deployments.generate.engines.transformers.linear import use_onednn
from deployments.generate.engines.transformers.pooling import PoolingScheduler
from deployments.generate.engines.transformers.runners import choose_runner
from deployments.generate.engines.transformers.scheduler import ScheduledSequence, Scheduler
from deployments.generate.engines.transformers.threads import Threads
from deployments.generate.grammar.matcher import MatcherFactory
from deployments.model.files import weights
from deployments.model.loading import Model

logger = logging.getLogger("ray.serve")

_KINDS = {"generate": AutoModelForCausalLM, "embed": AutoModel, "rank": AutoModelForSequenceClassification}
_POOLING_DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}


def _load(model: Model, args: TransformersArgs) -> PreTrainedModel:
    folder = weights(model.spec.source)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if args.hf_overrides:
        config = type(config).from_dict(model.config.root)
    sees = model.spec.vision or config.model_type == "idefics3"
    kind: Any = AutoModelForImageTextToText if sees else _KINDS[model.spec.task]
    network: PreTrainedModel = kind.from_pretrained(folder, config=config, dtype=args.dtype, trust_remote_code=False)
    use_onednn(network)
    return network


class TransformersEngine:
    resumes_grammars = True

    def __init__(self, model: Model) -> None:
        args = TransformersArgs.model_validate(
            (_POOLING_DEFAULTS if model.spec.pooling else {}) | model.spec.engine_args
        )
        self._threads = Threads(args.num_threads)
        network, limits = _load(model, args), (args.max_num_seqs, args.max_num_batched_tokens)
        self._scheduler = (
            PoolingScheduler(network, model.spec, *limits)
            if model.spec.pooling
            else Scheduler(choose_runner(network, args.max_cached_tokens), *limits)
        )
        self._tower = Tower(network, model) if model.spec.vision else None
        self._max_sequences = args.max_num_seqs
        self._matchers = MatcherFactory(model)
        self._loop = asyncio.get_running_loop()
        self._arrivals: queue.SimpleQueue[ScheduledSequence | None] = queue.SimpleQueue()
        self._outputs: dict[ScheduledSequence, asyncio.Queue[Step | BatonError]] = {}
        self._dead = False
        self._passes = 0
        self._thread = threading.Thread(target=self._work, name="transformers-engine", daemon=True)
        self._thread.start()

    async def prepare(self) -> None:
        """The constructor has done it all."""

    def capacities(self) -> list[Capacity]:
        """Its running sequences take no room from its small cache of finished ones, so there is nothing to schedule."""
        return []

    def max_sequences(self) -> int:
        return self._max_sequences

    def reload_seconds(self, rank: int) -> float:
        return 0

    async def add_adapter(self, name: str, folder: Path) -> None:
        raise InvalidRequest(NO_ADAPTERS)

    async def check(self, job: Job) -> None:
        if job.grammar:
            await asyncio.to_thread(self._matchers.matcher, job.grammar, job)

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        matcher = await asyncio.to_thread(self._matchers.matcher, job.grammar, job) if job.grammar else None
        self.check_health()
        seq = ScheduledSequence(job, matcher, SequenceImages(self._tower, job) if self._tower and job.images else None)
        outputs = self._outputs[seq] = asyncio.Queue()
        self._arrivals.put(seq)
        try:
            yield _steps(outputs)
        finally:
            seq.abandoned = True
            del self._outputs[seq]

    def running(self) -> int:
        return self._arrivals.qsize() + len(self._scheduler)

    def load(self) -> EngineLoad:
        active = self._scheduler.active
        return EngineLoad(active, max(self.running() - active, 0))

    def passes(self) -> int:
        return self._passes

    def check_health(self) -> None:
        if self._dead:
            raise EngineDead(DEAD)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join(10)

    def _work(self) -> None:
        try:
            with torch.inference_mode():
                while self._take_arrivals():
                    self._passes += 1
                    self._threads.adjust()
                    if results := self._scheduler.step():
                        self._loop.call_soon_threadsafe(self._deliver, results)
        except Exception:
            logger.exception("The Transformers engine failed.")
        finally:
            self._dead = True
            with suppress(RuntimeError):  # The loop may have closed first.
                self._loop.call_soon_threadsafe(self._fail_all)

    def _take_arrivals(self) -> bool:
        """Give new sequences to the scheduler, and block while it has none. Return False once the engine is closed."""
        while not self._scheduler or not self._arrivals.empty():
            if (seq := self._arrivals.get()) is None:
                return False
            self._scheduler.add(seq)
        return True

    def _deliver(self, results: list[tuple[ScheduledSequence, Step | BatonError]]) -> None:
        for seq, result in results:
            if outputs := self._outputs.get(seq):
                outputs.put_nowait(result)

    def _fail_all(self) -> None:
        self._deliver([(seq, EngineDead(DEAD)) for seq in self._outputs])


async def _steps(outputs: asyncio.Queue[Step | BatonError]) -> AsyncIterator[Step]:
    while True:
        result = await outputs.get()
        if isinstance(result, BatonError):
            raise result
        yield result
        if result.finish:
            return
