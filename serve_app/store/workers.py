"""A queue of jobs, and the threads that run them, each on a connection of its own.

Time in the queue never fails a job. Only a database that shows no sign of life does, and it fails the whole queue.
"""

import asyncio
import contextvars
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from serve_app.store import groups
from serve_app.store.groups import MAX_WEIGHT, URGENT, Job, LinkLost, Outcomes
from serve_app.store.link import Link

COMMIT_INTERVAL_S = 0.01
"""While writes arrive together, a group begins at most this often. A commit costs more than a write in it."""
_CHECK_S = 0.25


@dataclass(eq=False)
class _Worker:
    link: Link
    thread: threading.Thread = field(init=False)
    jobs: list[Job] = field(default_factory=list)
    is_stopped: bool = False
    seen: tuple[Link, int] | None = None
    """The link and its progress at the last check."""
    silent_s: float = 0
    """Counted in checks and not by the clock, so that a pause of this whole process is not blamed on the database."""


class Workers:
    def __init__(self, url: str, limit: int, *, writes: bool) -> None:
        self._url = url
        self._limit = limit
        self._writes = writes
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._workers: list[_Worker] = []
        self._unfinished: set[Job] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def delay_s(self) -> float:
        """How long the next job in the queue has waited, apart from urgent ones."""
        with self._changed:
            return next((time.monotonic() - job.queued_at for job in self._queue if job.work not in URGENT), 0)

    def submit(self, job: Job) -> None:
        """Queues a job, which runs even if its future is cancelled."""
        self._unfinished.add(job)
        with self._changed:
            (self._queue.appendleft if job.work in URGENT else self._queue.append)(job)
            self._changed.notify()
        if len(self._workers) < min(self._limit, len(self._unfinished)):
            self._workers.append(worker := _Worker(Link(self._url)))
            arguments = worker, asyncio.get_running_loop()
            worker.thread = threading.Thread(target=self._work, args=arguments, name="store", daemon=True)
            worker.thread.start()
        if self._timer is None:
            self._check_later()

    async def close(self, timeout_s: float) -> None:
        """Waits for the jobs, and closes the connections. A later job opens new ones."""
        deadline = time.monotonic() + timeout_s
        while self._unfinished and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        workers, self._workers = self._workers, []
        with self._changed:
            for worker in workers:
                worker.is_stopped = True
                if worker.jobs:
                    worker.link.interrupt()
            self._queue.clear()
            self._changed.notify_all()
        self._finish([(job, TimeoutError("it does not answer")) for job in self._unfinished])
        for worker in workers:
            await asyncio.to_thread(worker.thread.join, 2)

    def reconnect(self) -> None:
        """Closes the idle connections. In one process, SQLite's stay read-only for as long as any of them is."""
        with self._changed:
            for worker in self._workers:
                worker.is_stopped = not worker.jobs and not self._queue
            self._workers = [worker for worker in self._workers if not worker.is_stopped]
            self._changed.notify_all()

    def _work(self, worker: _Worker, loop: asyncio.AbstractEventLoop) -> None:
        while self._take(worker):
            started, is_crowded = time.monotonic(), len(worker.jobs) > 1
            outcomes = self._run(worker)
            worker.jobs = []
            with suppress(RuntimeError):  # The loop may have been closed.
                loop.call_soon_threadsafe(self._finish, outcomes)
            del outcomes  # An idle thread must not keep a request's memory.
            if self._writes and (is_crowded or self._queue) and len(self._queue) < MAX_WEIGHT // 4:
                time.sleep(max(0, started + COMMIT_INTERVAL_S - time.monotonic()))
        worker.link.close()

    def _take(self, worker: _Worker) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or worker.is_stopped)
            if worker.is_stopped:
                return False
            jobs = [self._queue.popleft()]
            weight = jobs[0].weight
            while self._writes and self._queue and (weight := weight + self._queue[0].weight) <= MAX_WEIGHT:
                jobs.append(self._queue.popleft())
            worker.jobs, worker.silent_s = jobs, 0
            return True

    def _run(self, worker: _Worker) -> Outcomes:
        outcomes: Outcomes = []
        jobs = worker.jobs
        while True:
            is_new = worker.link.is_lost
            try:
                if is_new:
                    worker.link.close()
                    worker.link = Link(self._url)
                    worker.link.open(writes=self._writes)
                if not self._writes:
                    return groups.read(worker.link, jobs[0])
                groups.write(worker.link, jobs, outcomes)
                return outcomes
            except Exception as error:
                worker.link.close()
                done = {job for job, _ in outcomes}
                jobs = [job for job in jobs if job not in done]
                # A connection may have died while it was idle, so a new one gets a try, unless the jobs were given up.
                if is_new or not isinstance(error, LinkLost) or not self._unfinished.issuperset(jobs):
                    if is_new and not any(other.link.is_open for other in self._workers):
                        jobs += self._drain()  # Each of them would wait for a login of its own.
                    cause = error.__cause__ if isinstance(error, LinkLost) else error
                    return outcomes + [(job, cause) for job in jobs]

    def _drain(self) -> list[Job]:
        with self._changed:
            jobs = list(self._queue)
            self._queue.clear()
        return jobs

    def _finish(self, outcomes: Outcomes) -> None:
        for job, outcome in outcomes:
            self._unfinished.discard(job)
            if not job.future.done():
                (job.future.set_exception if isinstance(outcome, Exception) else job.future.set_result)(outcome)

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_S, self._check, context=contextvars.Context())

    def _check(self) -> None:
        self._timer, stuck = None, []
        with self._changed:  # No worker takes other jobs meanwhile.
            for worker in self._workers:
                before, worker.seen = worker.seen, (worker.link, worker.link.progress)
                jobs = worker.jobs
                worker.silent_s = worker.silent_s + _CHECK_S if jobs and worker.seen == before else 0
                if jobs and worker.silent_s + _CHECK_S >= jobs[0].timeout_s:
                    stuck.append((worker, jobs))
            if stuck and all(worker.silent_s for worker in self._workers):
                self._finish([(job, TimeoutError("it does not answer")) for job in self._drain()])
            for worker, jobs in stuck:
                self._finish([(job, TimeoutError("it does not answer")) for job in jobs])
                worker.link.interrupt()
                worker.silent_s = 0
        if self._unfinished:
            self._check_later()
