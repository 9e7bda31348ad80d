"""Running a prompt's sequences on an engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest, Unavailable
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import Accepted, GenerateItem, Step
from deployments.generate.engines.base import Engine, Job
from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from deployments.model.loading import Model


class Generator:
    def __init__(self, model: Model, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._end_ids = end_token_ids(model)

    async def generate(self, prompt: Prompt, send: Callable[[GenerateItem], None]) -> None:
        """Send `Accepted` once the engine has taken every sequence, and then their steps."""
        allowed, stop_ids = prompt.decoding.allowed_token_ids, stop_token_ids(self._end_ids, prompt.decoding)
        if allowed and prompt.decoding.min_tokens and stop_ids.issuperset(allowed):
            raise InvalidRequest("`allowed_token_ids` has only stop tokens, which `min_tokens` forbids.", "min_tokens")
        grammar = await asyncio.to_thread(self._grammar, prompt) if self._needs_grammar(prompt) else None
        adapter = None if prompt.model == self._model.spec.name else prompt.model
        if adapter and adapter not in self._model.spec.adapters:
            raise Unavailable(f"The adapter {adapter!r} is being deployed.")
        async with AsyncExitStack() as running:
            streams = [
                await running.enter_async_context(self._engine.run(_job(prompt, s, stop_ids, grammar, adapter)))
                for s in prompt.sequences
            ]
            send(Accepted())
            pumps = [_pump(sequence, steps, send) for sequence, steps in zip(prompt.sequences, streams, strict=True)]
            if len(pumps) == 1:
                await pumps[0]
                return
            tasks = [asyncio.create_task(pump) for pump in pumps]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)  # They must have left their streams before those are closed.

    def _needs_grammar(self, prompt: Prompt) -> bool:
        spec, shape = self._model.spec, prompt.shape
        is_limited = shape.reasoning_budget is not None and prompt.start in ("either", "reasoning")
        is_shaped = shape.format is not None or is_limited or (spec.constrain_tools and bool(prompt.tools))
        if spec.engine == "vllm" and any(sequence.generated_ids for sequence in prompt.sequences):
            # vLLM cannot resume under a grammar. Where the request asks for no guarantee, the parser is enough.
            is_strict = any(tool.strict for tool in shape.callable(prompt.tools))
            is_shaped &= shape.format is not None or is_limited or shape.must_call or is_strict
        return is_shaped and spec.engine != "replay"

    def _grammar(self, prompt: Prompt) -> str:
        from deployments.generate.grammar.builder import build_grammar  # Imports torch, which replay does without.

        return build_grammar(self._model, prompt)


def _job(prompt: Prompt, sequence: Sequence, stop_ids: frozenset[int], grammar: str | None, adapter: str | None) -> Job:
    return Job(
        sequence=sequence if sequence.max_tokens else replace(sequence, max_tokens=1),
        sampling=prompt.sampling,
        decoding=prompt.decoding,
        stop_token_ids=stop_ids,
        score_prompt=prompt.output.echo and prompt.decoding.logprobs is not None and not sequence.generated_ids,
        grammar=grammar,
        adapter=adapter,
        trace=prompt.trace,
    )


async def _pump(sequence: Sequence, steps: AsyncIterator[Step], send: Callable[[Step], None]) -> None:
    async for step in steps:
        # A limit of 0 asks only for the prompt's scores. Engines cannot do that without drawing a token.
        send(step if sequence.max_tokens else replace(step, token_ids=[], scores=step.scores and [], finish="length"))
