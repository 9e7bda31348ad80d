"""A request's call to the next stage, made again from where it was if that stage's replica is lost."""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec.structs import replace

from deployments.contracts.errors import Abandoned, BatonError, EngineDead, Lost, Poisonous, Unavailable
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.transport.relay import Address, Frames, Receiver, Sink

logger = logging.getLogger("ray.serve")

Item = TypeVar("Item")

MAX_FRUITLESS = 3
"""Losses in a row without a token. A request that kills its replica would otherwise take down one after another."""
MAX_LOSSES = 20
FIRST_WAIT_S = 0.05
LONGEST_WAIT_S = 1.0


class ResumableCall(Generic[Item]):
    """The sink sees one call: one acceptance, each token once, and one end."""

    def __init__(
        self,
        receiver: Receiver[Item],
        call: Callable[[Address, Prompt], Frames],
        rest: Callable[[], Prompt],
        sink: Sink[Item],
        timeout_s: float,
    ) -> None:
        """`rest` gives the choices that have not ended, each with its tokens so far."""
        self._receiver = receiver
        self._call = call
        self._rest = rest
        self._sink = sink
        self._timeout_s = timeout_s
        self._was_accepted = False
        self._is_accepted = False
        self._fruitless = 0.0
        self._losses = 0
        self._wait_s = FIRST_WAIT_S
        self._retry: asyncio.TimerHandle | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._open()

    def cancel(self) -> None:
        for timer in (self._retry, self._deadline):
            if timer:
                timer.cancel()
        self._receiver.cancel(self._key)

    def put(self, item: Item) -> None:
        if not isinstance(item, Accepted):
            self._fruitless = 0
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
        if not self._can_go_on(error):
            self._finish(error)
        elif not self._rest().sequences:
            self._finish(None)
        elif self._count(error):
            self._finish(
                Poisonous("The request was stopped, because one replica after another was lost while running it.")
            )
        else:
            loop = asyncio.get_running_loop()
            if self._was_accepted and not self._deadline:  # Until then, the wait is for Ingress to bound.
                late = Abandoned(
                    f"The reply's replica was lost, and no other took it over within {self._timeout_s:g} s."
                )
                self._deadline = loop.call_later(self._timeout_s, self._finish, late)
            self._retry = loop.call_later(self._wait_s * random.uniform(0.5, 1.5), self._open)
            self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S)

    def _can_go_on(self, error: BatonError | None) -> bool:
        """A refusal, as for overload, is the client's to hear while it has no stream yet."""
        is_passing = self._was_accepted and isinstance(error, Unavailable) and not isinstance(error, Abandoned)
        return is_passing or isinstance(error, Lost | EngineDead)

    def _count(self, error: BatonError | None) -> bool:
        """Whether this was one loss too many."""
        if self._is_accepted:
            self._losses += 1
            self._fruitless += 1
            logger.info("A reply goes on elsewhere: %s", error)
        elif (
            error.may_have_arrived if isinstance(error, Lost) else type(error) is EngineDead
        ):  # Or the replica was dead already.
            self._fruitless += 0.5
        return self._fruitless > MAX_FRUITLESS or self._losses > MAX_LOSSES

    def _open(self) -> None:
        self._is_accepted = False
        rest = self._rest()
        self._key = self._receiver.open(
            self._call, replace(rest, is_admitted=True) if self._was_accepted else rest, self
        )

    def _finish(self, error: BatonError | None) -> None:
        self.cancel()
        self._sink.end(error)
