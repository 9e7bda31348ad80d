"""A deployment whose replicas are in this process. Its connections are in memory, so a test has nothing to close."""

import asyncio
from copy import copy

from deployments.transport.pool import Endpoint, Replica


class Wire(asyncio.Transport):
    """One direction of a connection. Bytes arrive in a later turn of the loop, in the pieces that `split` makes."""

    def __init__(self, peer, split):
        self.is_frozen = False
        self.writes = 0
        self._peer, self._split, self._is_closed = peer, split, False
        self._loop = asyncio.get_running_loop()

    def write(self, data):
        self.writes += 1
        for piece in [] if self.is_frozen else self._split(data):
            self._loop.call_soon(self._peer.data_received, piece)

    def is_closing(self):
        return self._is_closed

    def abort(self):
        self._is_closed = True
        self._loop.call_soon(self._peer.connection_lost, None)


class MemoryDeployment:
    def __init__(self, *servers, split=lambda data: [data]):
        self.calls = []
        """Every call that a replica has been given."""
        self.demands = 0
        """How many requests are asking for a replica."""
        self.wires = []
        """From the replicas to their callers."""
        self._split, self._watchers, self._servers = split, [], []
        self.set_replicas(*servers)

    def set_replicas(self, *servers):
        for server in servers:
            if server not in self._servers:
                self._servers.append(server)
                server.run = self._recorded(server.run)
        ports = {self._servers.index(server): server for server in servers}
        self._replicas = {str(port): self._replica(port, ports[port]) for port in ports}
        for on_change in self._watchers:
            on_change(self._replicas)

    def cut(self):
        for server in self._servers:
            server.disconnect()

    def watch(self, on_change):
        self._watchers.append(on_change)
        on_change(self._replicas)

    async def connect(self, endpoint, protocol):
        accepted = self._servers[endpoint.port].accept()
        self.wires.append(Wire(protocol, self._split))
        accepted.connection_made(self.wires[-1])
        protocol.connection_made(Wire(accepted, self._split))

    async def demand_replica(self):
        self.demands += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.demands -= 1

    def _replica(self, port, server):
        return Replica(Endpoint("memory", port, server.secret), server.slots._limits().max_ongoing_requests)

    def _recorded(self, run):
        def recorded(call, send):
            self.calls.append(copy(call))
            return run(call, send)

        return recorded
