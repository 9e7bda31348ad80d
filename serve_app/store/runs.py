"""Queries on running responses, and the leases by which replicas hold them.

Each write names its lease's token, and has no effect once another token has replaced it. So a replica that was presumed
dead cannot change a run that has been taken over, cancelled or deleted.
"""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, Double, and_, false, func, literal_column, or_, select, update

from serve_app.store import plain, responses, usage
from serve_app.store.dialects import Now
from serve_app.store.drafts import Draft
from serve_app.store.groups import Batched, alone, urgent
from serve_app.store.marks import OFFSET_OF_RUN, OWNER_PREFIX, TIME_OFFSET, spellings
from serve_app.store.records import Checkpoint, Claim, FinalRecord, Lease, Progress, StoredResponse
from serve_app.store.tables import event_batches, run_steps, runs

_CLAIMS_PER_SWEEP = 32
_NOW = Now() + literal_column(OFFSET_OF_RUN, Double)
"""The time as a run's row counts it."""


@dataclass(frozen=True)
class NewRun:
    draft: Draft
    body: bytes
    progress: Progress
    model: str | None
    """The key of the model that a replica must serve to take the run over. If it is None, the run cannot be continued,
    and a replica that finds its lease lapsed ends it."""
    lease_s: float


def _begin(connection: Connection, new: list[NewRun]) -> list[None]:
    responses.insert(
        connection,
        [
            responses.Insertion(run.draft, "in_progress" if run.progress.has_begun else "queued", run.body)
            for run in new
        ],
    )
    into = f"""
        INSERT INTO runs (response_id, token, model, lease_until, takeovers)
        SELECT column1, column2, column3, NOW() + {TIME_OFFSET} + column4, 0 FROM (VALUES {{}}) AS given"""
    rows = [(run.draft.new.id, run.progress.lease.token, run.model, float(run.lease_s)) for run in new]
    plain.write(connection, into, rows)
    _insert_steps(connection, [run.progress for run in new])
    _insert_events(connection, [run.progress for run in new])
    return [None] * len(new)


begin = Batched(_begin, lambda run: run.draft.weight)
"""Stores a new running response."""


@urgent
def advance(connection: Connection, held: list[Progress], lease_s: float) -> set[str]:
    """Renew the leases and save the checkpoints. Returns the tokens that still hold their runs."""
    renew = f"UPDATE runs SET lease_until = NOW() + {OFFSET_OF_RUN} + ?"
    tokens = _change_held(connection, renew, held, float(lease_s))
    moved = [progress for progress in held if progress.checkpoints and progress.lease.token in tokens]
    _insert_steps(connection, moved)
    _insert_events(connection, moved)
    begun = [progress.lease.response_id for progress in moved if progress.has_begun]
    plain.change(
        connection, "UPDATE responses SET status = 'in_progress' WHERE status = 'queued' AND id IN ({})", begun
    )
    return tokens


def release(connection: Connection, held: list[Progress]) -> None:
    """Save the checkpoints and offer the runs to other replicas. That does not count as a take-over."""
    tokens = advance(connection, held, lease_s=0)
    connection.execute(update(runs).where(runs.c.token.in_(tokens)).values(token="", takeovers=runs.c.takeovers - 1))


def _end(connection: Connection, ended: list[tuple[Progress, FinalRecord]]) -> list[bool]:
    tokens = _change_held(connection, "DELETE FROM runs", [progress for progress, _ in ended])
    held = [(progress, ending) for progress, ending in ended if progress.lease.token in tokens]
    responses.finish(connection, {progress.lease.response_id: ending for progress, ending in held})
    _insert_events(connection, [progress for progress, _ in held])
    usage.add(connection, [ending.charge for _, ending in held if ending.charge])
    # An earlier attempt may have been committed without its caller hearing of it.
    query = "SELECT body, output FROM responses JOIN turns ON turns.id = responses.id WHERE responses.id = ?"
    return [
        progress.lease.token in tokens
        or plain.rows(connection, query, progress.lease.response_id) == [(ending.body, ending.output)]
        for progress, ending in ended
    ]


end = Batched(_end)
"""Ends a run if its lease is still held. Returns whether the response now has this final record."""


def free(connection: Connection, models: Collection[str], abandoned_s: float) -> list[str]:
    """Returns the ids of some runs whose lease has lapsed.

    A run of a model that is not in `models` is returned only after `abandoned_s`, which leaves it to other servers that
    share the database and have that model.
    """
    is_ours = or_(runs.c.model.is_(None), runs.c.model.in_(models))
    is_free = or_(and_(runs.c.lease_until <= _NOW, is_ours), runs.c.lease_until <= _NOW - abandoned_s)
    return list(connection.scalars(select(runs.c.response_id).where(is_free).limit(_CLAIMS_PER_SWEEP)))


def is_in_background(connection: Connection, owner: str, response_id: str) -> bool:
    query = "SELECT 1 FROM responses WHERE id = ? AND owner IN (?, ?) AND background AND expires_at IS NULL"
    return bool(plain.rows(connection, query, response_id, *spellings(owner)))


def probe(connection: Connection) -> None:
    """A write that changes nothing, but blocks or fails whenever a lease renewal would."""
    connection.execute(update(runs).where(false()).values(token=""))


@alone
def claim(connection: Connection, response_id: str, lease_s: float, *, lapsed: bool) -> Claim | None:
    """Takes a run's lease. With `lapsed` it does so only if the lease has lapsed, and otherwise from any holder."""
    lease = Lease(response_id)
    change = update(runs).where(runs.c.response_id == response_id, *([runs.c.lease_until <= _NOW] if lapsed else []))
    change = change.values(token=lease.token, lease_until=_NOW + lease_s, takeovers=runs.c.takeovers + 1)
    if (
        run := connection.execute(change.returning(runs.c.model, runs.c.takeovers, runs.c.lease_until)).first()
    ) is None:
        return None
    query = "SELECT owner, status, background, body FROM responses WHERE id = ?"
    [(owner, status, background, body)] = plain.rows(connection, query, response_id)
    packer = responses.packer_of(connection, response_id)
    steps = select(run_steps.c.steps).where(run_steps.c.response_id == response_id).order_by(run_steps.c.position)
    last = select(func.max(event_batches.c.last_sequence)).where(event_batches.c.response_id == response_id)
    last_sequence = connection.scalar(last)
    return Claim(
        lease,
        owner.removeprefix(OWNER_PREFIX),
        run.model,
        run.takeovers,
        StoredResponse(status, bool(background), packer.unpack(body)),
        list(map(packer.unpack, connection.scalars(steps))),
        -1 if last_sequence is None else last_sequence,
        packer if run.lease_until >= TIME_OFFSET else None,
    )


def _change_held(connection: Connection, change: str, held: list[Progress], *parameters: float) -> set[str]:
    """Updates or deletes the runs whose leases are still held, and returns their tokens."""
    tokens, change = [progress.lease.token for progress in held], change + " WHERE token IN ({})"
    if connection.dialect.name == "postgresql" or len(tokens) == 1:
        return {token for (token,) in plain.rows_for(connection, change + " RETURNING token", tokens, *parameters)}
    # SQLite is slow to return many rows, and has no other writer that could come between these statements.
    found = plain.listed(connection, "SELECT LISTED(token) FROM runs WHERE token IN ({})", tokens)
    plain.change(connection, change, tokens, *parameters)
    return found


def _checkpoints(held: list[Progress]) -> list[tuple[str, Checkpoint]]:
    return [(progress.lease.response_id, point) for progress in held for point in progress.checkpoints]


def _insert_steps(connection: Connection, held: list[Progress]) -> None:
    into = "INSERT INTO run_steps (response_id, position, steps) VALUES {} ON CONFLICT DO NOTHING"
    plain.write(connection, into, [(key, point.position, point.steps) for key, point in _checkpoints(held)])


def _insert_events(connection: Connection, held: list[Progress]) -> None:
    into = "INSERT INTO event_batches (response_id, last_sequence, frames) VALUES {} ON CONFLICT DO NOTHING"
    rows = [(key, point.last_sequence, point.frames) for key, point in _checkpoints(held) if point.frames]
    plain.write(connection, into, rows)
