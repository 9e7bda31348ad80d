"""Lets other requests have a turn during a loop whose length a request decides."""

import asyncio
from time import monotonic

_SLICE_S = 0.005


class Pace:
    def __init__(self) -> None:
        self._due = monotonic() + _SLICE_S

    async def step(self) -> None:
        if monotonic() >= self._due:
            await asyncio.sleep(0)
            self._due = monotonic() + _SLICE_S
