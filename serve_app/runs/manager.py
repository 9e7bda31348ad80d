"""The life cycle of a stored run: starting it, ending it, and taking it over from a replica that is gone."""

import asyncio
import contextvars
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from deployments.contracts.errors import BatonError, Unavailable
from serve_app.access.control import Access
from serve_app.access.policies import granted
from serve_app.pipeline.client import Pipeline
from serve_app.runs.event_log import EventLogPoller
from serve_app.runs.journal import model_key
from serve_app.runs.leases import GONE, LeasedRun, LeaseKeeper
from serve_app.runs.run import HandedOver, Run, Stopped
from serve_app.runs.writer import WriterFactory
from serve_app.settings.sharing import KeyPolicy
from serve_app.store import completions, responses, runs
from serve_app.store.database import Database
from serve_app.store.drafts import Draft
from serve_app.store.errors import StoreError
from serve_app.store.files import parts_with_files
from serve_app.store.records import Claim, Lease, NewResponse
from serve_app.store.usage import UsageRow, this_hour
from serve_app.telemetry import by_key, request_log
from serve_app.telemetry.capture import Capture
from serve_app.tools.registry import ServerRegistry
from serve_app.tools.session import ToolSession

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
Outcome = tuple[dict[str, Any], BatonError | None]

LEASE_S = 10.0
SWEEP_S = 1.0
PURGE_S = 60.0
ABANDONED_S = 600
"""How long a run whose lease has lapsed waits for a server that has its model, before any server fails it."""
MAX_TAKEOVERS = 5
"""A run fails after this many take-overs, so that one which crashes its replica cannot crash all of them in turn."""
RETRY_WAITS_S = (0.5, 1, 2, 4, 8, 16, 30)
"""The waits before a background run retries a stage that is unavailable. A new token resets the series."""
FOREGROUND_TIMEOUT_S = 5
"""How long a foreground stream that has finished waits for a store that is down. It waits for a busy one."""


class RunManager:
    """Owns this replica's stored runs, and sweeps the store for runs whose lease has lapsed."""

    def __init__(
        self,
        database: Database,
        pipeline: Pipeline,
        make_writer: WriterFactory,
        registry: ServerRegistry,
        keep_s: float,
        access: Access,
        log: request_log.Destination,
    ) -> None:
        self._access = access
        self._log = log
        self._writer_id = uuid.uuid4().hex
        """Of this replica's rows of usage for background runs."""
        self.poller = EventLogPoller(database)
        self.keep_s = keep_s
        self._database = database
        self._pipeline = pipeline
        self._make_writer = make_writer
        self._registry = registry
        self._leases = LeaseKeeper(database, LEASE_S, self.poller.wake)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loops: list[asyncio.Task[None]] = []

    @property
    def _model_keys(self) -> list[str]:
        specs = self._pipeline.catalogue.models.values()
        return [model_key(spec, has_media) for spec in specs for has_media in (False, True)]

    def start(self) -> None:
        self._loops = [_detached(_restarting(loop)) for loop in (self._sweep, self._leases.keep, self.poller.poll)]

    async def close(self) -> None:
        """Releases the background runs, so that another replica can take them without waiting for their leases."""
        for loop in self._loops:
            loop.cancel()
        handed = [leased for leased in self._leases.leased.values() if leased.run.is_background]
        for leased in handed:
            self._leases.drop(leased)
            leased.run.stop(HandedOver(GONE))
        if handed:
            with suppress(StoreError):
                await self._database.write(runs.release, [leased.progress() for leased in handed])
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=FOREGROUND_TIMEOUT_S)
        for task in self._tasks:
            task.cancel()

    async def begin(self, run: Run, new: NewResponse) -> LeasedRun:
        """Stores the response as running.

        A background run then continues in a task of its own, and counts against its owner's quota until it ends.
        """
        parent = request_log.current.get()
        capture, limits = None, granted.get()
        if parent and run.is_background:
            capture, parent.capture = parent.capture, None

        async def begin() -> LeasedRun:
            leased = LeasedRun(run, Lease(run.id), new.owner)
            model = self._key_of(run, new) if run.is_background else None
            assert run.packer is not None
            draft, body = Draft(new, run.packer), run.packer.body(run.plan.envelope, has_ended=False)
            await self._database.write(runs.begin, runs.NewRun(draft, body, leased.progress(), model, LEASE_S))
            leased.unsaved.clear()
            self._leases.add(leased)
            if run.is_background:
                self._start(leased, parent, capture, limits)
            return leased

        # If a foreground client leaves here, the lease is never renewed, and the sweep ends the response.
        return await (asyncio.shield(self._spawn(begin())) if run.is_background else begin())

    def end(self, leased: LeasedRun, error: BatonError | None) -> asyncio.Task[Outcome]:
        """Stores the final response, even if the caller is cancelled. The task returns it, with any error to report."""
        self._leases.drop(leased)
        ending = self._spawn(self._end(leased, error))
        self._leases.keep_until(leased.lease, ending)
        return ending

    async def cancel(self, response_id: str) -> None:
        """Takes the run's lease from whichever replica holds it, and ends the run after its last stored event."""

        async def cancel() -> None:
            if claim := await self._database.write(runs.claim, response_id, LEASE_S, lapsed=False):
                self.abandon(response_id)
                ending = self.end(LeasedRun(await self._restore(claim), claim.lease, claim.owner), None)
                await asyncio.wait([ending], timeout=FOREGROUND_TIMEOUT_S)

        if not self._leases.is_ending(response_id):  # Otherwise its final record is already waiting for the store.
            await asyncio.shield(self._spawn(cancel()))

    def abandon(self, response_id: str) -> None:
        """Stops a run that was just cancelled or deleted.

        If another replica holds it, that one finds out when it next renews the lease.
        """
        if leased := self._leases.leased.pop(response_id, None):
            leased.run.stop(Stopped(GONE))
        self.poller.wake()

    def _key_of(self, run: Run, new: NewResponse) -> str:
        spec = self._pipeline.catalogue.find(run.plan.envelope["model"])
        may_get_images = spec.vision is not None and run.loop is not None
        return model_key(spec, may_get_images or any(map(parts_with_files, new.history.items + new.given)))

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = _detached(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _start(
        self,
        leased: LeasedRun,
        parent: request_log.Entry | None,
        capture: Capture | None,
        limits: KeyPolicy | None = None,
    ) -> None:
        self._access.quotas.hold(leased.owner)
        driving = self._spawn(self._drive(leased, parent, capture, limits))
        driving.add_done_callback(lambda _: self._access.quotas.release(leased.owner))

    async def _drive(
        self, leased: LeasedRun, parent: request_log.Entry | None, capture: Capture | None, limits: KeyPolicy | None
    ) -> None:
        """`parent` is the request that began the run, unless another replica did."""
        granted.set(limits)
        line = request_log.Line(
            id=leased.run.id, method=request_log.BACKGROUND, path="/v1/responses", key=leased.owner, status=200
        )
        line.reply_id, line.other_ids = leased.run.id, [parent.line.id] if parent else []
        with request_log.logging_as(line, "responses", parent.trace if parent else {}, self._log) as entry:
            entry.capture, entry.allowance = capture, self._access.rates.allowance(leased.owner)
            if entry.allowance and leased.run.plan.prompt:  # The request has counted these.
                entry.allowance.tokens = leased.run.plan.prompt.sequences[0].prompt_length
            try:
                error = await self._generate(leased.run)
            finally:
                leased.run.close_tools()
            request_log.note_error(error)
        if not isinstance(error, Stopped):
            await self.end(leased, error)

    async def _generate(self, run: Run) -> BatonError | None:
        failures = 0
        while True:
            count = run.token_count
            try:
                await run.generate(self._pipeline)
                error = None
            except BatonError as failure:
                error = failure
            failures = 0 if run.token_count > count else failures
            if not isinstance(error, Unavailable) or failures == len(RETRY_WAITS_S):
                return error
            await asyncio.sleep(RETRY_WAITS_S[failures])
            failures += 1

    async def _end(self, leased: LeasedRun, error: BatonError | None) -> Outcome:
        run = leased.run
        response = run.writer.final(error)
        if run.is_background:
            run.writer.close(response, error)
        progress, ending = leased.progress(), run.final_record(response, self.keep_s)
        if run.is_background and (usages := run.writer.usages()):
            requests = int("compaction_usage" not in response)  # Otherwise it was counted with its summary.
            row = UsageRow(this_hour(), leased.owner, response["model"], self._writer_id, requests)
            ending = replace(ending, charge=row.plus(*usages))
        deadline = time.monotonic() + FOREGROUND_TIMEOUT_S
        while True:
            try:
                if await self._database.write(runs.end, (progress, ending)):
                    if run.is_background:
                        self.poller.wake()
                    if charge := ending.charge:
                        by_key.count_tokens(charge.key, charge.model, charge.usage)
                    return response, error
                error = Stopped(GONE)
                break
            except StoreError as failure:
                # A background run keeps trying. If it gave up, another replica would generate its last tokens again.
                if not run.is_background and time.monotonic() > deadline:
                    error = failure
                    break
                await asyncio.sleep(0.5)
        return run.writer.final(error), error

    async def _sweep(self) -> None:
        purged_at = -PURGE_S
        while True:
            try:
                free = await self._database.read(runs.free, self._model_keys, ABANDONED_S)
                if lapsed := [response_id for response_id in free if not self._leases.holds(response_id)]:
                    await self._wait_out_outage(has_failed=False)
                for response_id in lapsed:
                    if claim := await self._database.write(runs.claim, response_id, LEASE_S, lapsed=True):
                        await self._take_over(claim)
                if time.monotonic() - purged_at >= PURGE_S:
                    has_more = [await self._database.write(kind.purge) for kind in (responses, completions)]
                    purged_at = purged_at if any(has_more) else time.monotonic()
            except StoreError:
                await self._wait_out_outage(has_failed=True)
            await asyncio.sleep(SWEEP_S)

    async def _wait_out_outage(self, has_failed: bool) -> None:
        """Waits until the store accepts writes.

        Leases lapse during an outage although their holders are alive. So after one, this also gives the holders time
        to renew before any run is taken over.
        """
        while True:
            started = time.monotonic()
            try:
                await self._database.write(runs.probe)
                break
            except StoreError:
                has_failed = True
                await asyncio.sleep(SWEEP_S)
        if has_failed or time.monotonic() - started > SWEEP_S / 2:
            await asyncio.sleep(2 * SWEEP_S)

    async def _take_over(self, claim: Claim) -> None:
        leased = LeasedRun(await self._restore(claim), claim.lease, claim.owner)
        if leased.run.plan.prompt is None:
            self.end(leased, BatonError("The replica that ran this response is gone."))
        elif claim.model not in self._model_keys:
            self.end(leased, BatonError("The model that began this response is no longer served."))
        elif claim.takeovers > MAX_TAKEOVERS:
            self.end(leased, BatonError(f"{claim.takeovers} replicas were lost while running this response."))
        else:
            logger.info("Taking over %s after %d tokens.", leased.run.id, leased.run.token_count)
            if loop := leased.run.plan.loop:
                sees = self._pipeline.catalogue.find(loop.request.model).vision is not None
                leased.run.session = ToolSession(self._registry, leased.run.id, {}, loop.limits.characters, sees)
            self._leases.add(leased)
            self._start(leased, None, self._log.capture(claim.owner))

    async def _restore(self, claim: Claim) -> Run:
        return await asyncio.to_thread(Run.restored, claim, self._make_writer)


def _detached(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task outside the request's context, where Serve would cancel its calls together with the request."""
    return asyncio.create_task(work, context=contextvars.Context())


async def _restarting(loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await loop()
        except Exception:
            logger.exception("A task of the response store failed, and starts again.")
            await asyncio.sleep(SWEEP_S)
