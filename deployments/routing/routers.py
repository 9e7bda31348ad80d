"""Serve's request routers for the three inner stages.

Serve queues every call for a routing task, which gives its pick to the oldest waiting call or else hangs when two calls
share a request. These routers pick in the call's own task, and leave it to Serve's queue only while no replica can
take it. That needs two private methods, which is one reason why Ray's minor version is pinned.
"""

import asyncio
import time
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.routing.choosers import PrefixChooser, Queues, by_key, shortest

_ANSWER_S = 3
"""A replica that has not accepted a call after this long is asked whether it lives."""
_PROBE_BACKOFF = 3
"""How often Serve doubles the 0.1 s that it waits for a queue's length."""


class ShortestQueue(FIFOMixin, RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._unanswered_since: dict[ReplicaID, float] = {}
        self._silent: set[ReplicaID] = set()
        self._asking: asyncio.Task[None] | None = None
        self._asking_silent: asyncio.Task[None] | None = None

    def choose(self, queues: Queues, arguments: list[Any]) -> str:
        return shortest(queues)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [candidate_replicas]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._unanswered_since.setdefault(replica_id, time.monotonic())

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        super().on_new_queue_len_info(replica_id, num_ongoing_requests)
        self._unanswered_since.pop(replica_id, None)
        self._silent.discard(replica_id)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._silent &= self.curr_replicas.keys()
        for replica_id in self._unanswered_since.keys() - self.curr_replicas.keys():
            del self._unanswered_since[replica_id]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        if len(self.curr_replicas) > 1:
            await self._refresh()
        able, queues = {}, {}
        for replica_id, replica in self.curr_replicas.items():
            length = self.replica_queue_len_cache.get(replica_id) or 0
            if length < replica.max_ongoing_requests and replica_id not in self._silent:
                able[replica_id.unique_id], queues[replica_id.unique_id] = replica, length
        if is_retry or not able:  # The same choice would only be refused again.
            return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        return able[self.choose(queues, pending_request.args)]

    async def _refresh(self) -> None:
        """Ask the replicas whose queues are not known. Nobody waits for those that did not answer the last time."""
        overdue = time.monotonic() - _ANSWER_S
        silent, unknown = [], []
        for replica_id, replica in self.curr_replicas.items():
            if replica_id in self._silent:
                silent.append(replica)
            elif (
                self.replica_queue_len_cache.get(replica_id) is None
                or self._unanswered_since.get(replica_id, overdue) < overdue
            ):
                unknown.append(replica)
        if silent and (not self._asking_silent or self._asking_silent.done()):
            self._asking_silent = asyncio.create_task(self._ask(silent))
        if unknown:
            if not self._asking or self._asking.done():
                self._asking = asyncio.create_task(self._ask(unknown))
            await asyncio.shield(self._asking)

    async def _ask(self, replicas: list[RunningReplica]) -> None:
        for replica, length in await self._probe_queue_lens(replicas, _PROBE_BACKOFF):
            if length is None:
                self._silent.add(replica.replica_id)
                self.replica_queue_len_cache.invalidate_key(replica.replica_id)
            else:
                self.on_new_queue_len_info(replica.replica_id, length)


class ConversationRouter(ShortestQueue):
    """For `Preprocess.call`, whose first argument is the conversation's key."""

    def choose(self, queues: Queues, arguments: list[Any]) -> str:
        return by_key(queues, arguments[0])


class PrefixRouter(ShortestQueue):
    """For `Generate.generate`, whose second argument is the prompt."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chooser = PrefixChooser()

    def choose(self, queues: Queues, arguments: list[Any]) -> str:
        return self._chooser.choose(queues, arguments[1].affinity)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._chooser.hear({replica.replica_id.unique_id: replica.routing_stats for replica in replicas})
