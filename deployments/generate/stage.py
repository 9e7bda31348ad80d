"""A Generate replica without Ray. It runs the prompts that Postprocess sends on one engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from deployments.contracts.errors import AlreadyDead, Unavailable
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem
from deployments.generate.engines.base import Engine
from deployments.generate.generator import Generator
from deployments.model.loading import Model
from deployments.routing.choosers import RecentPrefixes
from deployments.transport.envelope import Call
from deployments.transport.server import ChannelServer
from deployments.transport.slots import Limits

logger = logging.getLogger("ray.serve")

LINGER_S = 540
"""How long a replica that is scaled away goes on with its conversations. The autoscaler does not see them meanwhile, so
this is less than the default `downscale_delay_s`. It also leaves the last replies time within the drain's 900 s."""
LINGER_POLL_S = 2.0


class GenerateStage:
    def __init__(self, model: Model, engine: Engine, replica: str = "", limits: Callable[[], Limits] = Limits) -> None:
        self.generator = Generator(model, engine, replica)
        self.recent_prefixes = RecentPrefixes()
        self.server = ChannelServer("Generate", {"generate": self._generate}, limits, self.generator.gate.demand)

    async def drain(self, is_scaling_down: Callable[[], Awaitable[bool]]) -> None:
        """Send the held calls elsewhere, and finish the others. In a scale-down, first let the conversations end."""
        gate = self.generator.gate
        self.server.linger()
        gate.stop_holding()
        self.generator.spare.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while gate.has_residents() and await is_scaling_down():  # noqa: ASYNC110
                    await asyncio.sleep(LINGER_POLL_S)
        logger.info("The replica takes no more calls. Resident conversations: %d.", gate.demand().resident)
        await self.server.drain()

    async def _generate(self, call: Call, send: Callable[[GenerateItem], None]) -> None:
        prompt = call.take_body(Prompt)
        prompt.trace = call.trace
        self.recent_prefixes.add(prompt.affinity)
        try:
            await self.generator.generate(prompt, send)
        except Unavailable as error:
            if self.server.is_draining and type(error) is Unavailable:
                # Callers of every release take this error to another replica. A plain refusal would reach the client.
                raise AlreadyDead("The replica is being stopped.") from None
            raise
