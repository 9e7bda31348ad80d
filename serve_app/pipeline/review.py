"""A reply whose end, and perhaps whose calls, wait until the `after_model` hooks have approved them."""

import asyncio
from typing import Any

from deployments.contracts.events import Batch, Echo, Event, Finish, PartStart
from deployments.postprocess.parsed import gather
from serve_app.hooks.steps import Hooks
from serve_app.hooks.types import Reply
from serve_app.pipeline.stream import ReplyStream


class ReviewedStream(ReplyStream):
    def __init__(self, hooks: Hooks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hooks = hooks
        self._events: dict[int, list[Event]] = {}
        self._held: dict[int, list[Batch]] = {}
        self._reviews: dict[int, asyncio.Task[None]] = {}
        self._is_generated = False

    async def take(self) -> list[Batch] | None:
        batches: list[Batch] | None = []
        if not any(review.done() for review in self._reviews.values()):
            if not self._is_generated:
                self._is_generated = (batches := await super().take()) is None
            elif self._reviews:
                await self._change()
            else:
                return None
        passed = [batch for batch in batches or () if not self._holds(batch)]
        for choice in [choice for choice, review in self._reviews.items() if review.done()]:
            self._reviews.pop(choice).result()
            passed += self._held.pop(choice)
        return passed

    def close(self) -> None:
        super().close()
        for review in self._reviews.values():
            if not review.cancel():
                review.exception()

    def _holds(self, batch: Batch) -> bool:
        self._events.setdefault(batch.choice, []).extend(batch.events)
        begins_call = any(isinstance(event, PartStart) and event.kind == "tool_call" for event in batch.events)
        if not (batch.choice in self._held or batch.finish or (begins_call and self._hooks.holds_calls)):
            return False
        self._held.setdefault(batch.choice, []).append(batch)
        if finish := batch.finish:
            self._reviews[batch.choice] = review = asyncio.create_task(self._review(batch.choice, finish))
            review.add_done_callback(lambda _: self.wake())
        return True

    async def _review(self, choice: int, finish: Finish) -> None:
        events = self._events.pop(choice)
        if not isinstance(next((event for event in events if not isinstance(event, Echo)), None), PartStart):
            events.insert(0, PartStart("text"))  # A run that was taken over goes on in the middle of a part.
        parsed = gather(events, finish.reason)
        await self._hooks.approve(
            Reply(self._prompt.model, parsed.reasoning, parsed.content, parsed.tool_calls, finish.reason)
        )
