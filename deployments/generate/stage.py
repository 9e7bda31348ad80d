"""A Generate replica without Ray. It runs the prompts that Postprocess sends on one engine."""

from collections.abc import Callable

from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem
from deployments.generate.engines.base import Engine
from deployments.generate.generator import Generator
from deployments.model.loading import Model
from deployments.routing.choosers import RecentPrefixes
from deployments.transport.envelope import Call
from deployments.transport.server import ChannelServer
from deployments.transport.slots import Limits


class GenerateStage:
    def __init__(self, model: Model, engine: Engine, replica: str = "", limits: Callable[[], Limits] = Limits) -> None:
        self.generator = Generator(model, engine, replica)
        self.recent_prefixes = RecentPrefixes()
        self.server = ChannelServer("Generate", {"generate": self._generate}, limits)

    async def _generate(self, call: Call, send: Callable[[GenerateItem], None]) -> None:
        prompt = call.take_body(Prompt)
        prompt.trace = call.trace
        self.recent_prefixes.add(prompt.affinity)
        await self.generator.generate(prompt, send)
