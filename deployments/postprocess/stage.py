"""A Postprocess replica without Ray. It passes each prompt to Generate, and turns the tokens into events."""

import logging
from collections.abc import Callable
from functools import partial

from deployments.contracts.events import PostprocessItem
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Affinity, Prompt
from deployments.contracts.steps import GenerateItem
from deployments.model.cache import ModelCache
from deployments.model.loading import Model, load_model
from deployments.postprocess.reply import Reply
from deployments.routing.choosers import PrefixChooser, Queues
from deployments.telemetry import metrics
from deployments.transport.channel import Sink
from deployments.transport.envelope import Call, new_call
from deployments.transport.pool import ChannelPool, Deployment, OpenCall, Replica
from deployments.transport.server import ChannelServer
from deployments.transport.slots import Limits

logger = logging.getLogger("ray.serve")


class _GenerateClient:
    """Sends a model's prompts to the Generate replica that has their prefix cached, or has room for it."""

    def __init__(self, deployment: Deployment) -> None:
        self._chooser = PrefixChooser()
        self.pool: ChannelPool[GenerateItem] = ChannelPool(deployment, GenerateItem, on_replicas=self._learn)

    def _learn(self, replicas: dict[str, Replica]) -> None:
        self._chooser.learn({name: replica.routing_stats for name, replica in replicas.items()})

    def start(self, parent: Call, prompt: Prompt, sink: Sink[GenerateItem]) -> OpenCall[GenerateItem]:
        call = new_call("generate", prompt.model, prompt.without_repeats(), None, parent.trace, parent.request_id)
        return self.pool.open(call, sink, partial(self._choose, prompt.affinity))

    def _choose(self, affinity: Affinity, queues: Queues) -> str:
        self._chooser.room.update(self.pool.demands())
        return self._chooser.choose(queues, affinity, self.pool.lingering())


class PostprocessStage:
    def __init__(
        self,
        specs: list[ModelSpec],
        find_generate: Callable[[ModelSpec], Deployment],
        load: Callable[[ModelSpec], Model] = load_model,
        limits: Callable[[], Limits] = Limits,
        on_tool_call: Callable[[str, str], None] = lambda model, outcome: None,
    ) -> None:
        """`find_generate` gives a model's Generate deployment, in this application or in the model's own."""
        self._specs = specs
        self._models = ModelCache(specs, load)
        self._find_generate = find_generate
        self._on_tool_call = on_tool_call
        self._clients: dict[tuple[str | None, str], _GenerateClient] = {}
        self.server = ChannelServer("Postprocess", {"reply": self._reply}, limits)

    def connect(self) -> None:
        for spec in self._specs:
            self._client(spec).pool.start()

    def _client(self, spec: ModelSpec) -> _GenerateClient:
        if (key := (spec.application, spec.name)) not in self._clients:
            self._clients[key] = _GenerateClient(self._find_generate(spec))
        return self._clients[key]

    async def _reply(self, call: Call, send: Callable[[PostprocessItem], None]) -> None:
        prompt = call.take_body(Prompt)
        model = await self._models.get(call.model, call.external_spec)
        reply = Reply(model, prompt, send)
        await reply.run(partial(self._client(model.spec).start, call))
        for checked in reply.tool_calls:
            if checked.outcome != "cut_off":
                metrics.TOOL_CALLS.labels(prompt.model, checked.outcome).inc()
                self._on_tool_call(prompt.model, checked.outcome)
            if checked.is_wrong:
                name, model_name = checked.name, prompt.model
                logger.warning(
                    "A call of %r by the model %r missed: %s %r", name, model_name, checked.outcome, checked.keyword
                )
