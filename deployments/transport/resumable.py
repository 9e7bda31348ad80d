"""A call that generates, which is made again from where it had got to if the next stage's replica is lost."""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from deployments.contracts.errors import (
    Abandoned,
    AlreadyDead,
    BatonError,
    EngineDead,
    Lost,
    Poisonous,
    Unavailable,
    cause_of,
)
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.transport.channel import Sink

logger = logging.getLogger("ray.serve")

Item = TypeVar("Item")

MAX_LOSSES_WITHOUT_TOKEN = 3
"""A request that kills its replica would otherwise take down one after another."""
MAX_LOSSES = 20
FIRST_WAIT_S = 0.05
LONGEST_WAIT_S = 1.0


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class ResumableCall(Generic[Item]):
    """However many attempts it takes, the sink sees one call: one acceptance, each token once, and one end."""

    def __init__(
        self,
        start: Callable[[Prompt, Sink[Item]], Cancellable],
        remainder: Callable[[], Prompt],
        sink: Sink[Item],
        timeout_s: float,
    ) -> None:
        """`start` makes one attempt. `remainder` gives the choices that have not ended, each with its tokens so far."""
        self._start = start
        self._remainder = remainder
        self._sink = sink
        self._timeout_s = timeout_s
        self._was_accepted = False
        self._is_accepted = False
        self._losses_without_token = 0.0
        self._losses = 0
        self._wait_s = FIRST_WAIT_S
        self._retry: asyncio.TimerHandle | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._attempt: Cancellable | None = start(remainder(), self)

    def cancel(self) -> None:
        if self._attempt is None:
            return
        for timer in (self._retry, self._deadline):
            if timer:
                timer.cancel()
        self._attempt.cancel()
        # These refer back to this call. The cycles would keep the prompt in memory until a full garbage collection.
        self._attempt = None
        del self._start, self._remainder, self._sink

    def put(self, item: Item) -> None:
        if not isinstance(item, Accepted):
            self._losses_without_token = 0
            self._sink.put(item)
            return
        self._is_accepted, self._wait_s = True, FIRST_WAIT_S
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        if not self._was_accepted:
            self._was_accepted = True
            self._sink.put(item)

    def end(self, error: BatonError | None) -> None:
        if not self._is_retryable(error):
            self._finish(error)
        elif not self._remainder().sequences:
            self._finish(None)
        elif self._count_loss(error):
            stopped = Poisonous("The request was stopped, because one replica after another was lost while running it.")
            stopped.cause = cause_of(error or stopped)
            self._finish(stopped)
        else:
            loop = asyncio.get_running_loop()
            if self._was_accepted and not self._deadline:  # Before that, Ingress's `start_timeout_s` bounds the wait.
                late = Abandoned(
                    f"The reply's replica was lost, and no other took it over within {self._timeout_s:g} s."
                )
                late.cause = cause_of(error or late)
                self._deadline = loop.call_later(self._timeout_s, self._finish, late)
            self._retry = loop.call_later(self._wait_s * random.uniform(0.5, 1.5), self._start_again)
            self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S)

    def _is_retryable(self, error: BatonError | None) -> bool:
        """Until the reply has begun, a refusal such as for overload goes to the client, which can decide itself."""
        is_temporary = self._was_accepted and isinstance(error, Unavailable) and not isinstance(error, Abandoned)
        return is_temporary or isinstance(error, Lost | EngineDead)

    def _count_loss(self, error: BatonError | None) -> bool:
        """Return whether this was one loss too many."""
        if isinstance(error, AlreadyDead):  # This request did not cause it, even if it was accepted and then held.
            return False
        if self._is_accepted:
            self._losses += 1
            self._losses_without_token += 1
            logger.info("A reply goes on elsewhere: %s", error)
        elif type(error) in (Lost, EngineDead):
            self._losses_without_token += 0.5
        return self._losses_without_token > MAX_LOSSES_WITHOUT_TOKEN or self._losses > MAX_LOSSES

    def _start_again(self) -> None:
        self._is_accepted = False
        prompt = self._remainder()
        try:
            self._attempt = self._start(replace(prompt, is_admitted=True) if self._was_accepted else prompt, self)
        except BatonError as error:
            self._finish(error)

    def _finish(self, error: BatonError | None) -> None:
        sink = self._sink
        self.cancel()
        sink.end(error)
