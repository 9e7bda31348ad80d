"""A caller's channels to all the replicas of one deployment, and the choice among them for each call."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from deployments.contracts.errors import BatonError, RequestTooLarge
from deployments.routing.choosers import Queues, shortest
from deployments.routing.room import Demands
from deployments.transport.channel import Channel, Sink
from deployments.transport.envelope import Call, incompatible
from deployments.transport.slots import MAX_ONGOING_REQUESTS

logger = logging.getLogger("ray.serve")

Item = TypeVar("Item")
Choose = Callable[[Queues], str]

MAX_BODY_BYTES = 512 * 2**20
MAX_SILENT_BEATS = 13
"""After this many heartbeats without an answer, a replica counts as lost, and its calls are made again elsewhere."""
SUSPECT_BEATS = 3
"""After this many, it gets new calls only if no other replica answers either."""
RECONNECT_S = 0.25
_CONNECT_TIMEOUT_S = 10
_DEMAND_S = 10


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Replica:
    endpoint: Endpoint | None
    """None for a replica of a release that had no channels."""
    max_ongoing_requests: int = MAX_ONGOING_REQUESTS
    routing_stats: Mapping[str, Any] = field(default_factory=dict)


class Deployment(Protocol):
    """What a pool needs to know of the deployment that it calls. `transport/serve.py` has it for a Serve handle."""

    def watch(self, on_change: Callable[[dict[str, Replica]], None]) -> None:
        """Report the running replicas by their ids, now and after each change."""

    async def connect(self, endpoint: Endpoint, protocol: asyncio.Protocol) -> None: ...

    async def demand_replica(self) -> None:
        """Count as a queued request, which starts a deployment that is scaled to zero. May raise `Unavailable`."""


class OpenCall(Generic[Item]):
    """A call that is running on a channel, or waiting for one."""

    def __init__(self, pool: "ChannelPool[Item]", call: Call, sink: Sink[Item], choose: Choose) -> None:
        self._pool = pool
        self._call: Call | None = call
        self._sink = sink
        self._choose = choose
        self._running: tuple[Channel[Item], int] | None = None

    def cancel(self) -> None:
        if self._running:
            channel, call_id = self._running
            channel.cancel(call_id)
        elif waiting := self._pool.waiting.pop(self, None):
            waiting.cancel()

    def start(self) -> None:
        channel = self._pool.channel(self._choose(self._pool.queues()))
        call, self._call = self._call, None  # A long reply need not keep the encoded copy of its prompt.
        assert call
        self._running = channel, channel.start(call, self._sink)

    def fail(self, error: BatonError) -> None:
        del self._pool.waiting[self]
        self._sink.end(error)


class ChannelPool(Generic[Item]):
    def __init__(
        self,
        deployment: Deployment,
        item_type: Any,
        max_silent_beats: int = MAX_SILENT_BEATS,
        on_replicas: Callable[[dict[str, Replica]], None] = lambda _: None,
    ) -> None:
        self.waiting: dict[OpenCall[Item], asyncio.Task[None]] = {}
        """The calls for which there is no channel yet, oldest first."""
        self._deployment = deployment
        self._item_type = item_type
        self._max_silent_beats = max_silent_beats
        self._on_replicas = on_replicas
        self._is_started = False
        self._replicas: dict[str, Replica] = {}
        self._connectors: dict[str, asyncio.Task[None]] = {}
        self._usable: dict[str, Channel[Item]] = {}
        self._lingering: dict[str, Channel[Item]] = {}

    def start(self) -> None:
        """Connect to the replicas now, so that the first call need not wait for that."""
        if not self._is_started:
            self._is_started = True
            self._deployment.watch(self._set_replicas)

    def open(self, call: Call, sink: Sink[Item], choose: Choose = shortest) -> OpenCall[Item]:
        """Start a call. Nothing reaches the sink before this has returned."""
        if len(call.body) > MAX_BODY_BYTES:
            raise RequestTooLarge(f"The request takes more than the limit of {MAX_BODY_BYTES // 2**20} MiB to pass on.")
        opened = OpenCall(self, call, sink, choose)
        if self._usable:
            opened.start()
        else:
            self.start()
            # In the HTTP request's own context, Serve would cancel the wait of a background response with its client.
            self.waiting[opened] = asyncio.create_task(self._wait(opened), context=contextvars.Context())
        return opened

    def queues(self) -> Queues:
        """The load of each replica that answers and has room. Either condition is dropped if no replica meets it."""
        usable = self._usable
        answering = {name: channel.load for name, channel in usable.items() if channel.silent_beats <= SUSPECT_BEATS}
        loads = answering or {name: channel.load for name, channel in usable.items()}
        return {name: load for name, load in loads.items() if load < self._replicas[name].max_ongoing_requests} or loads

    def demands(self) -> Demands:
        return {name: channel.demand for name, channel in self._usable.items() if channel.demand}

    def lingering(self) -> list[str]:
        """The replicas that answer, but take only their conversations' next turns. A call may choose one of them."""
        return [name for name, channel in self._lingering.items() if channel.silent_beats <= SUSPECT_BEATS]

    def channel(self, name: str) -> Channel[Item]:
        return self._usable.get(name) or self._lingering[name]

    async def _wait(self, call: OpenCall[Item]) -> None:
        """Runs until a channel has taken the call, or the call is cancelled."""
        try:
            while True:
                if not self._replicas:
                    with suppress(TimeoutError):  # Serve says that a deployment has failed only to a new demand.
                        async with asyncio.timeout(_DEMAND_S):
                            await self._deployment.demand_replica()
                elif not self._connectors:
                    raise incompatible("the called replicas are from before the first version of the envelope")
                await asyncio.sleep(RECONNECT_S)
        except BatonError as error:
            if call in self.waiting:
                call.fail(error)

    def _set_replicas(self, replicas: dict[str, Replica]) -> None:
        self._replicas = replicas
        for name in self._connectors.keys() - replicas.keys():
            self._connectors.pop(name).cancel()
            if channel := self._usable.get(name):
                channel.unlist()
        for name, replica in replicas.items():
            if replica.endpoint and name not in self._connectors:
                connector = self._stay_connected(name, replica.endpoint)
                self._connectors[name] = asyncio.create_task(connector, context=contextvars.Context())
        self._on_replicas(replicas)

    async def _stay_connected(self, name: str, endpoint: Endpoint) -> None:
        """Runs for as long as Serve lists the replica."""
        failures = 0
        while True:
            channel = self._new_channel(name, endpoint)
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):  # `wait_for` can swallow a cancellation.
                    await self._deployment.connect(endpoint, channel)
                failures = 0
                await channel.disconnected.wait()
            except OSError as error:
                failures += 1
                if failures % 100 == 10:  # The first few are usually a dead replica that Serve has yet to notice.
                    logger.warning("The replica %s cannot be reached at %s: %r", name, endpoint, error)
            finally:
                channel.unlist()
            await asyncio.sleep(RECONNECT_S)

    def _new_channel(self, name: str, endpoint: Endpoint) -> Channel[Item]:
        def on_change() -> None:
            for channels in (self._usable, self._lingering):
                if channels.get(name) is channel:
                    del channels[name]
            if not channel.is_usable and not channel.is_lingering:
                return
            if earlier := self._lingering.get(name):  # Serve also unlists a replica while it reconfigures it.
                earlier.retire()
            if channel.is_lingering:
                self._lingering[name] = channel
                return
            if name not in self._replicas:  # It was unlisted a moment ago, and its connector is about to retire it.
                return
            self._usable[name] = channel
            waiting, self.waiting = self.waiting, {}
            for call, task in waiting.items():
                task.cancel()
                call.start()

        channel: Channel[Item] = Channel(endpoint.secret, self._item_type, self._max_silent_beats, on_change)
        return channel
