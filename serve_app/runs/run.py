"""One response while it is generated: the rounds of the model, and the server's tool calls between them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from deployments.contracts.errors import BatonError, ContextOverflow, InvalidRequest
from deployments.contracts.events import Batch, Finish
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Request
from deployments.contracts.steps import Accepted
from serve_app.events import KEEP_ALIVE_S, EncodedEvent
from serve_app.pipeline.client import Pipeline
from serve_app.pipeline.stream import ReplyStream
from serve_app.runs import journal
from serve_app.runs.event_log import encode_events
from serve_app.runs.plan import Plan, RunStep
from serve_app.runs.writer import WriterFactory
from serve_app.store.packing import Packer
from serve_app.store.records import Checkpoint, Claim, FinalRecord
from serve_app.telemetry import request_log
from serve_app.tools.loop import ToolLoop
from serve_app.tools.records import CallsStarted, Listing, ToolResult, WindowFull
from serve_app.tools.session import ToolSession, interrupted

logger = logging.getLogger("ray.serve")

Flush = Callable[[], Awaitable[None]]

UNSTORED_KEEP_S = 600
"""How long a background response with `store: false` can be fetched."""


class Stopped(BatonError):
    """The run no longer belongs to this replica, because it was cancelled, deleted or taken over."""


class HandedOver(Stopped):
    """This replica is shutting down, and has released the run for another one to continue."""


async def _no_flush() -> None:
    pass


class Run:
    """Drives a response to its end, one step at a time.

    Every change goes through `_apply`, and a background run records each step in its journal. Applying the journal's
    steps to a new `Run` therefore restores the same state on another replica.
    """

    def __init__(self, plan: Plan, make_writer: WriterFactory, *, has_events: bool) -> None:
        self.plan = plan
        self.id: str = plan.envelope["id"]
        self.is_background: bool = plan.envelope["background"]
        self.loop = ToolLoop(plan.loop) if plan.loop else None
        self.session: ToolSession | None = None
        """The connections to the tools' servers. The run's caller sets it if the plan has a tool loop."""
        self.packer: Packer | None = None
        """The run's caller sets it if the run is stored. A run that began in store format 1 has none."""
        self.writer = make_writer(plan, self.loop)
        self.writer.has_events = has_events
        self.token_count = 0
        self.has_called_tools = False
        self._round_ids: list[int] = []
        self.progressed_at = self._last_event_at = time.monotonic()
        self.max_hold_s = 0.0
        """How long the model may hold a prompt. It is 0 until one has been accepted."""
        self._steps: list[RunStep] = []
        self._position = 0
        self._saved_count = 0
        self._was_saved = asyncio.Event()
        self._scope: asyncio.Timeout | None = None
        self._stop: BatonError | None = None

    @classmethod
    def restored(cls, claim: Claim, make_writer: WriterFactory) -> "Run":
        """Rebuilds a run by replaying its journal. If that is missing or unreadable, the run's plan has no prompt."""
        run = cls(Plan(msgspec.json.decode(claim.stored.body)), make_writer, has_events=False)
        if claim.steps:
            try:
                replayed = cls(journal.decode_plan(claim.steps[0]), make_writer, has_events=False)
                for steps in claim.steps[1:]:
                    for step in journal.decode_steps(steps):
                        replayed._apply(step)
                run = replayed
            except Exception:
                logger.exception("The stored steps of %s cannot be read.", run.id)
        run.packer = claim.packer
        run._steps.clear()
        run._position = run._saved_count = len(claim.steps)
        run.writer.has_events, run.writer.last_sequence = run.is_background, claim.last_sequence
        return run

    async def generate(self, pipeline: Pipeline, flush: Flush = _no_flush) -> None:
        """Generates until the reply ends.

        `flush` is first called when the engine has accepted the prompt or a tool is about to run. After that it is
        called whenever there are new events.
        """
        try:
            async with asyncio.timeout(None) as self._scope:
                while self._stop is None and self.writer.ending is None:
                    await self._next_stage(pipeline, flush)
        except BatonError:
            raise
        except Exception:
            if self._stop is None:
                logger.exception("A request failed.")
                raise BatonError("The server failed while writing the reply.") from None
        finally:
            self._scope = None
            if not self.is_background:
                self.close_tools()
        if self._stop is not None:
            raise self._stop

    def close_tools(self) -> None:
        if self.session:
            self.session.close(has_ended=not isinstance(self._stop, HandedOver))

    def mark_saved(self, checkpoint: Checkpoint) -> None:
        self._saved_count = checkpoint.position + 1
        self._was_saved.set()

    def stop(self, reason: BatonError) -> None:
        """Makes `generate` cancel its work, which frees the engine, and raise `reason`."""
        if self._stop is None:
            self._stop = reason
            if self._scope is not None:
                with suppress(RuntimeError):
                    self._scope.reschedule(0)

    def take_events(self) -> list[EncodedEvent]:
        """Returns the events since the last call, or a keep-alive if there have been none for `KEEP_ALIVE_S`."""
        if not (events := self.writer.take()):
            if time.monotonic() - self._last_event_at < KEEP_ALIVE_S or self.writer.ending:
                return events
            self.writer.keep_alive()
            events = self.writer.take()
        self._last_event_at = time.monotonic()
        return events

    def checkpoint(self) -> list[Checkpoint]:
        """Returns a checkpoint of the steps and events since the last one, if there are any.

        The first checkpoint holds the plan instead of steps.
        """
        events = self.take_events()
        if self._position and not events and not self._steps:
            return []
        steps = journal.encode_steps(self._steps) if self._position else journal.encode_plan(self.plan)
        frames = encode_events(events)
        if self.packer:
            steps, frames = self.packer.pack(steps), self.packer.events(frames)
        self._steps.clear()
        self._position += 1
        return [Checkpoint(self._position - 1, steps, self.writer.last_sequence, frames)]

    def final_record(self, response: dict[str, Any], keep_s: float) -> FinalRecord:
        output = self.writer.history_items(response)
        joins = response["conversation"] and response["status"] in ("completed", "incomplete")
        return FinalRecord(
            response["status"],
            self.packer.body(response, has_ended=True) if self.packer else msgspec.json.encode(response),
            msgspec.json.encode(response["output"] if self.packer else output),
            keep_s if response["store"] else min(keep_s, UNSTORED_KEEP_S),
            response["conversation"]["id"] if joins else None,
            self.plan.conversation_input + output,
        )

    async def _next_stage(self, pipeline: Pipeline, flush: Flush) -> None:
        loop, session = self.loop, self.session
        if loop is None or session is None:
            assert self.plan.prompt is not None
            await self._generate(pipeline, self.plan.prompt, flush)
        elif loop.unlisted:
            for listing in await asyncio.gather(*map(session.list, loop.unlisted)):
                self._apply(listing)
        elif loop.round.is_started:  # The calls were sent by a replica that is gone.
            for index in loop.waiting:
                self._apply(interrupted(index))
        elif loop.round.is_generated:
            await self._call_tools(loop, session, flush)
        elif prompt := await self._next_prompt(pipeline, loop):
            await self._generate(pipeline, prompt, flush)
        else:
            self._apply(WindowFull())

    async def _next_prompt(self, pipeline: Pipeline, loop: ToolLoop) -> Prompt | None:
        """Prepares the next round's prompt, or returns None if it cannot fit the context window.

        Before giving up, it shortens this response's tool results more and more, by leaving out their middles.
        """
        assert self.plan.loop is not None
        if not loop.rounds:
            is_as_planned = all(source.tools is not None for source in self.plan.loop.sources)
            return self.plan.prompt if is_as_planned else await prepare(pipeline, loop.request())
        for max_characters in (None, 8000, 2000, 500):
            with suppress(ContextOverflow):
                return await prepare(pipeline, loop.request(max_characters))
        return None

    async def _generate(self, pipeline: Pipeline, prompt: Prompt, flush: Flush) -> None:
        if self._round_ids:
            prompt = replace(prompt, sequences=[replace(prompt.sequences[0], generated_ids=list(self._round_ids))])
        max_hold_s = pipeline.catalogue.find(prompt.model).max_hold_s
        async with pipeline.reply(prompt, waits_for_start=self.is_background) as reply:
            self.max_hold_s = max_hold_s
            self._apply(Accepted())
            await flush()
            # Without a task of its own, each token's wake-up would resume the frames of all callers.
            await asyncio.create_task(self._follow(reply, flush))

    async def _follow(self, reply: ReplyStream, flush: Flush) -> None:
        while (batches := await reply.take()) is not None:
            for batch in batches:
                self._apply(batch)
            self.progressed_at = time.monotonic()
            await flush()

    async def _call_tools(self, loop: ToolLoop, session: ToolSession, flush: Flush) -> None:
        async def call(index: int) -> None:
            self._apply(await session.run(index, loop.round.calls[index], loop.pages.next_cursor))
            self.progressed_at = time.monotonic()
            await flush()

        self._apply(CallsStarted())
        position = self._position
        await flush()
        # Wait until `CallsStarted` is stored. Otherwise a take-over could send the calls a second time.
        while self.is_background and self._saved_count <= position:
            self._was_saved.clear()
            await self._was_saved.wait()
        self.has_called_tools = True
        request_log.enter("tools")
        async with asyncio.TaskGroup() as group:
            for index in loop.waiting:
                group.create_task(call(index))

    def _apply(self, step: RunStep) -> None:
        writer, loop, ending = self.writer, self.loop, None
        if isinstance(step, Batch):
            writer.write(step)
            self.token_count += len(step.token_ids)
            self._round_ids += step.token_ids
            if step.events and type(finish := step.events[-1]) is Finish:  # `step.finish`, without the call.
                self._round_ids, ending = [], finish.reason
        else:
            writer.begin()
        if loop:
            self._apply_to_loop(loop, step)
            ending = loop.ending
        if ending:
            writer.end(ending)
        if self.is_background:
            self._steps.append(step)

    def _apply_to_loop(self, loop: ToolLoop, step: RunStep) -> None:
        match step:
            case Batch():
                loop.add_batch(step)
            case Listing():
                loop.add_listing(step)
                self.writer.add_listing(step)
            case CallsStarted():
                loop.start()
                self.writer.start_calls(loop.round.calls)
            case ToolResult():
                loop.add_result(step)
                self.writer.add_result(step)
            case WindowFull():
                loop.ending = "length"


async def prepare(pipeline: Pipeline, request: Request) -> Prompt:
    try:
        return await pipeline.prepare(request)
    except InvalidRequest as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
