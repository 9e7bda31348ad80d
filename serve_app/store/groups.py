"""Running a group of jobs as one transaction, so that they share its commit and, where they can, its statements."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from serve_app.store.dialects import Lock, lock
from serve_app.store.link import Link

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Work = TypeVar("Work", bound=Callable[..., Any])

MAX_WEIGHT = 128
"""What the jobs of a group may weigh together. Most weigh 1."""
_ATTEMPTS = 10
_LOST_RACES = ("23503", "23505", "40P01")
"""The SQLSTATEs of a row that another transaction deleted or inserted meanwhile, and of a deadlock."""

ALONE: set[Callable[..., Any]] = set()
URGENT: set[Callable[..., Any]] = set()


def alone(work: Work) -> Work:
    """Marks a write that may have to wait for another replica's locks, and so must not hold up a group."""
    ALONE.add(work)
    return work


def urgent(work: Work) -> Work:
    """Marks a write that goes to the front of the queue."""
    URGENT.add(work)
    return work


@dataclass(frozen=True, eq=False)
class Batched(Generic[Argument, Result]):
    """A write that is called once for all its jobs in a group, with the list of their arguments."""

    for_all: Callable[[Connection, list[Argument]], list[Result]]
    weigh: Callable[[Argument], int] = lambda _: 1

    def __call__(self, connection: Connection, argument: Argument, /) -> Result:
        return self.for_all(connection, [argument])[0]


@dataclass(eq=False, slots=True)
class Job:
    """A call of `work`. It may be made several times, so it must change nothing but the database."""

    work: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    timeout_s: float
    """How long the database may show no sign of life while it runs this job."""
    future: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    queued_at: float = field(default_factory=time.monotonic)

    @property
    def weight(self) -> int:
        if isinstance(self.work, Batched):
            return self.work.weigh(self.args[0])
        return MAX_WEIGHT if self.work in ALONE else 1


Outcomes = list[tuple[Job, Any]]
"""Each job with its result, or with the exception that it raised."""


def cause_of(error: BaseException) -> BaseException:
    return error.orig or error if isinstance(error, DBAPIError) else error


class LinkLost(Exception):
    """The connection broke before anything was committed, so the jobs can run again on another."""


def read(link: Link, job: Job) -> Outcomes:
    try:
        return [(job, job.work(link.connection, *job.args, **job.kwargs))]
    except Exception as error:
        if link.is_lost:
            raise LinkLost from error
        return [(job, error)]


def write(link: Link, jobs: list[Job], outcomes: Outcomes, attempt: int = 1) -> None:
    """Commits the jobs and adds their outcomes. If one fails, the group is halved until that one is alone."""
    try:
        link.begin()
    except Exception as error:
        raise LinkLost from error
    try:
        if attempt > 1:
            lock(link.connection, Lock.DELETION)  # With this, no deletion can win the race again.
        results = _call(link.connection, jobs)
    except Exception as error:
        if not link.is_lost:
            link.roll_back()
        if link.is_lost:
            raise LinkLost from error
        if len(jobs) > 1:
            write(link, jobs[: len(jobs) // 2], outcomes)
            write(link, jobs[len(jobs) // 2 :], outcomes)
        elif attempt < _ATTEMPTS and getattr(cause_of(error), "sqlstate", None) in _LOST_RACES:
            write(link, jobs, outcomes, attempt + 1)
        else:
            outcomes.append((jobs[0], error))
        return
    try:
        link.execute("COMMIT")
    except Exception as error:  # A failed commit is never retried, because it may have taken effect.
        link.close()
        results = [(job, error) for job in jobs]
    outcomes += results


def _call(connection: Connection, jobs: list[Job]) -> Outcomes:
    by_work: dict[Callable[..., Any], list[Job]] = {}
    for job in jobs:
        by_work.setdefault(job.work, []).append(job)
    results: Outcomes = []
    for work, alike in by_work.items():
        if isinstance(work, Batched):
            results += zip(alike, work.for_all(connection, [job.args[0] for job in alike]), strict=True)
        else:
            results += [(job, work(connection, *job.args, **job.kwargs)) for job in alike]
    return results
