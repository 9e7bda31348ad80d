"""One response being generated. Its plan and its steps are all that another replica needs to go on with it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from serve_app.api.responding import KEEP_ALIVE_S
from serve_app.api.responses.items import as_history
from serve_app.api.responses.tools import Callee
from serve_app.api.responses.writer import ResponseWriter
from serve_app.graph import Graph
from serve_app.sealing import Sealer
from serve_app.store.records import Checkpoint, Claim, Ending, Item

logger = logging.getLogger("ray.serve")

Step = Accepted | Batch

UNSTORED_KEEP_S = 600
"""How long a background response with `store: false` can be fetched."""


class Plan(msgspec.Struct):
    """Stored while a background response runs, so the next release must be able to read it."""

    envelope: dict[str, Any]
    prompt: Prompt | None = None
    callees: dict[str, Callee] = msgspec.field(default_factory=dict)
    conversation_input: list[Item] = msgspec.field(default_factory=list)


class Stopped(BatonError):
    """The run is no longer this replica's."""


class Run:
    def __init__(self, plan: Plan, sealer: Sealer, *, has_events: bool) -> None:
        self.plan = plan
        self.id: str = plan.envelope["id"]
        self.is_background: bool = plan.envelope["background"]
        self.writer = ResponseWriter(plan.envelope, plan.callees, sealer, has_events=has_events)
        self.token_ids: list[int] = []
        self.moved_at = self._spoke_at = time.monotonic()
        self._steps: list[Step] = []
        self._position = 0
        self._scope: asyncio.Timeout | None = None
        self._stop: BatonError | None = None

    @classmethod
    def restored(cls, claim: Claim, sealer: Sealer) -> "Run":
        """A run whose steps are missing or unreadable comes back without a prompt."""
        run = cls(Plan(msgspec.json.decode(claim.stored.body)), sealer, has_events=False)
        if claim.steps:
            try:
                replayed = cls(msgspec.json.decode(claim.steps[0], type=Plan), sealer, has_events=False)
                for steps in claim.steps[1:]:
                    for step in msgspec.json.decode(steps, type=list[Step]):
                        replayed._apply(step)
                run = replayed
            except Exception:
                logger.exception("The stored steps of %s cannot be read.", run.id)
        run._steps.clear()
        run._position = len(claim.steps)
        run.writer.has_events, run.writer.last_sequence = run.is_background, claim.last_sequence
        return run

    async def generate(self, graph: Graph, flush: Callable[[], Awaitable[None]] | None = None) -> None:
        """Go on to the reply's end. `flush` is called once the engine has accepted, and after all new events."""
        try:
            async with asyncio.timeout(None) as self._scope:
                if self._stop is None and self.writer.finish is None:
                    await self._generate(graph, flush)
        except BatonError:
            raise
        except Exception:
            if self._stop is None:
                logger.exception("A request failed.")
                raise BatonError("The server failed while writing the reply.") from None
        finally:
            self._scope = None
        if self._stop is not None:
            raise self._stop

    def stop(self, reason: BatonError) -> None:
        """Make `generate` free the engine and raise `reason`."""
        if self._stop is None:
            self._stop = reason
            if self._scope is not None:
                with suppress(RuntimeError):
                    self._scope.reschedule(0)

    def frames(self) -> bytes:
        """The new events. If there have been none for long, a keep-alive."""
        now = time.monotonic()
        if not (frames := self.writer.take()) and now - self._spoke_at >= KEEP_ALIVE_S and not self.writer.finish:
            self.writer.keep_alive()
            frames = self.writer.take()
        if frames:
            self._spoke_at = now
        return frames

    def checkpoint(self) -> list[Checkpoint]:
        """What is new since the last one, if anything is. The first holds the plan."""
        frames = self.frames()
        if self._position and not frames and not self._steps:
            return []
        steps = msgspec.json.encode(self._steps if self._position else self.plan)
        self._steps.clear()
        self._position += 1
        return [Checkpoint(self._position - 1, steps, self.writer.last_sequence, frames)]

    def ending(self, response: dict[str, Any], keep_s: float) -> Ending:
        output = list(map(as_history, response["output"]))
        joins = response["conversation"] and response["status"] in ("completed", "incomplete")
        return Ending(
            response["status"],
            msgspec.json.encode(response),
            output,
            keep_s if response["store"] else min(keep_s, UNSTORED_KEEP_S),
            response["conversation"]["id"] if joins else None,
            self.plan.conversation_input + output,
        )

    async def _generate(self, graph: Graph, flush: Callable[[], Awaitable[None]] | None) -> None:
        prompt = self.plan.prompt
        assert prompt is not None
        if self.token_ids:
            prompt = replace(prompt, sequences=[replace(prompt.sequences[0], generated_ids=list(self.token_ids))])
        async with graph.reply(prompt) as reply:
            self._apply(Accepted())
            while True:
                if flush:
                    await flush()
                if (batches := await reply.take()) is None:
                    return
                for batch in batches:
                    self._apply(batch)
                self.moved_at = time.monotonic()

    def _apply(self, step: Step) -> None:
        if isinstance(step, Accepted):
            self.writer.begin()
        else:
            self.writer.write(step)
            self.token_ids += step.token_ids
        if self.is_background:
            self._steps.append(step)
