"""One request in Postprocess: its calls to Generate and its choices."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, CheckedCall, Finish, PostprocessItem
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted, GenerateItem, Score, Step
from deployments.model.loading import Model
from deployments.postprocess.call_check import check_calls
from deployments.postprocess.choice import Choice, PooledChoice, spelled_in_stops
from deployments.postprocess.parser.parts import ParsedCall
from deployments.runtime.lanes import Lanes
from deployments.runtime.pace import Pace
from deployments.telemetry import metrics
from deployments.transport.channel import Sink
from deployments.transport.remainder import remainder
from deployments.transport.resumable import Cancellable, ResumableCall

_FEW_STOPS = 4

_lanes = Lanes(1)


def _single_tokens(step: Step, scores: list[Score]) -> Iterator[Step]:
    """Split a step into single tokens, so that a writer can tell which part each log-probability belongs to."""
    for index, (token_id, score) in enumerate(zip(step.token_ids, scores, strict=True)):
        finish = step.finish if index == len(scores) - 1 else None
        yield replace(step, token_ids=[token_id], scores=[score], finish=finish)


class _LaterCall:
    """The sink of every call but a request's first. Only the first call's `Accepted` is passed on to Ingress."""

    def __init__(self, reply: "Reply") -> None:
        self._reply = reply

    def put(self, item: GenerateItem) -> None:
        if isinstance(item, Accepted):
            self._reply.count_acceptance()
        else:
            self._reply.put(item)

    def end(self, error: BatonError | None) -> None:
        self._reply.end(error)


class Reply:
    """The sink of the request's calls. Steps are handled as they arrive, with no queue or task between."""

    def __init__(self, model: Model, prompt: Prompt, send: Callable[[PostprocessItem], None]) -> None:
        self._model = model
        self._prompt = prompt
        self._send = send
        self._choices: dict[int, Choice | PooledChoice] = {}
        self.tool_calls: list[CheckedCall] = []
        """The tool calls of the finished choices."""
        self._checks: list[asyncio.Task[None]] = []
        self._timeout_s = model.spec.resume_timeout_s
        self._calls: dict[int, ResumableCall[GenerateItem]] = {}
        self._work_ns = {sequence.choice: 0 for sequence in prompt.sequences}
        self._began = time.monotonic()
        self._acceptance = Accepted()
        self._unaccepted = 0
        self._steps_before_acceptance: list[Step] = []
        self._done: asyncio.Future[BatonError | None] = asyncio.get_running_loop().create_future()

    async def run(self, generate: Callable[[Prompt, Sink[GenerateItem]], Cancellable]) -> None:
        prompt, pace = self._prompt, Pace()
        is_long = len(prompt.output.stop) > _FEW_STOPS
        spelled = (
            await _lanes.in_thread(prompt.affinity.tenant, spelled_in_stops, self._model, prompt) if is_long else None
        )
        for sequence in prompt.sequences:
            self._choices[sequence.choice] = (
                PooledChoice(sequence) if self._model.spec.pooling else Choice(self._model, prompt, sequence, spelled)
            )
            await pace.step()
        # A call can only be cancelled as a whole. A stop string may end one choice before the others, so then each
        # choice needs a call of its own.
        groups = [[sequence] for sequence in prompt.sequences] if prompt.output.stop else [prompt.sequences]
        self._unaccepted = len(groups)
        try:
            for group in groups:
                choices = [sequence.choice for sequence in group]
                sink: Sink[GenerateItem] = _LaterCall(self) if self._calls else self
                call = ResumableCall(generate, partial(self._remainder, choices), sink, self._timeout_s)
                self._calls |= dict.fromkeys(choices, call)
                if group is not groups[-1]:
                    await asyncio.sleep(0)  # Each call carries the whole prompt, so each gets a frame of its own.
            error = await self._done
            for check in self._checks:
                await check
            if error:
                raise error
        finally:
            for check in self._checks:
                check.cancel()
            for call in self._calls.values():
                call.cancel()

    def _remainder(self, choices: list[int]) -> Prompt:
        # If a request has several calls, only the first is checked against the limit on the engine's queue.
        is_admitted = self._prompt.is_admitted or choices[0] != self._prompt.sequences[0].choice
        sequences = [self._choices[choice].so_far() for choice in choices if choice in self._choices]
        is_retry = not self._calls.keys().isdisjoint(choices)
        # A choice's first step is the first work that is counted for it.
        has_waited = is_retry and not any(self._work_ns[choice] for choice in choices)
        waited_s = time.monotonic() - self._began if has_waited else None
        if waited_s and self._acceptance.is_held and not self._unaccepted:
            self._report_hold(choices[0], waited_s)  # The next replica reports only its own part.
        rest = remainder(self._prompt, sequences, waited_s)
        output = replace(rest.output, stop=[])  # Generate does not read them, and they may be large.
        return replace(rest, is_admitted=is_admitted, affinity=replace(rest.affinity, is_retry=is_retry), output=output)

    def put(self, item: GenerateItem) -> None:
        if isinstance(item, Accepted):
            self._acceptance = item
            self.count_acceptance()
        elif self._unaccepted:
            self._steps_before_acceptance.append(item)
        else:
            if item.held_ms:
                self._report_hold(item.choice, item.held_ms / 1000)
            self._feed(item)

    def count_acceptance(self) -> None:
        self._unaccepted -= 1
        if not self._unaccepted:
            self._send(self._acceptance)
            for step in self._steps_before_acceptance:
                self.put(step)

    def end(self, error: BatonError | None) -> None:
        if error is not None:
            self._finish(error)

    def _report_hold(self, choice: int, seconds: float) -> None:
        self._send(Batch(choice, [], [], work_us=round(seconds * 1e6)))

    def _feed(self, step: Step) -> None:
        if step.scores is not None and len(step.token_ids) > 1:
            for single in _single_tokens(step, step.scores):
                self._feed(single)
            return
        if (choice := self._choices.get(step.choice)) is None:
            return
        started = time.perf_counter_ns()
        batch = choice.feed(step)
        if not self._work_ns[step.choice]:
            batch.prompt_usage = choice.prompt_usage()
        self._work_ns[step.choice] += time.perf_counter_ns() - started or 1
        if choice.ending is None:
            self._send(batch)
        else:
            batch = replace(batch, work_us=self._work_ns[step.choice] // 1000)
            if choice.calls:
                self._checks.append(asyncio.create_task(self._send_checked(batch, choice.ending, choice.calls)))
            else:
                self._send(batch)
            if unread := choice.ending.unread_calls:
                metrics.PARSE_FAILURES.labels(self._prompt.model).inc(unread)
            del self._choices[step.choice]
            # A call whose choices the engine finished ends by itself.
            call = self._calls.pop(step.choice)
            if step.finish is None:
                call.cancel()
            if not self._choices:
                self._finish(None)

    async def _send_checked(self, batch: Batch, finish: Finish, calls: list[ParsedCall]) -> None:
        """A choice's last batch says how its calls fit their tools, so it waits for that."""
        prompt = self._prompt
        tools, is_cut = prompt.constraints.callable(prompt.tools), finish.reason == "length"
        finish.calls = await _lanes.in_thread(prompt.affinity.tenant, check_calls, calls, tools, is_cut)
        self.tool_calls += finish.calls
        self._send(batch)

    def _finish(self, error: BatonError | None) -> None:
        if not self._done.done():
            self._done.set_result(error)
