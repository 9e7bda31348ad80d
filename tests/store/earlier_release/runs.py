"""Responses that are running, and the leases by which replicas hold them.

Each write names its lease's token and has no effect once another has replaced it. So a replica that was
thought dead cannot change a run that has been taken over, cancelled or deleted.
"""

from collections.abc import Collection

from msgspec import json
from sqlalchemy import Connection, and_, delete, false, func, insert, or_, select, update

from serve_app.store.dialects import Now
from serve_app.store.tables import event_batches, responses, run_steps, runs, turns
from tests.store.earlier_release import conversations
from tests.store.earlier_release.dialects import insert_new
from tests.store.earlier_release.records import Checkpoint, Claim, Ending, Lease, NewResponse, Progress, Stored
from tests.store.earlier_release.responses import insert_response

_CLAIMED_AT_ONCE = 32


def begin(
    connection: Connection, new: NewResponse, body: bytes, progress: Progress, model: str | None, lease_s: float
) -> None:
    """`model` is what a replica must serve to take the run over. With None, whoever finds it can only end it."""
    insert_response(connection, new, "in_progress" if progress.has_begun else "queued", body)
    connection.execute(
        insert(runs).values(lease_until=Now() + lease_s),
        {"response_id": new.id, "token": progress.lease.token, "model": model, "takeovers": 0},
    )
    _insert_steps(connection, [progress])
    _insert_events(connection, [progress])


def advance(connection: Connection, held: list[Progress], lease_s: float) -> set[str]:
    """Renew the leases and save the checkpoints. Returns the tokens that still hold their runs."""
    renew = update(runs).where(runs.c.token.in_([progress.lease.token for progress in held]))
    tokens = set(connection.scalars(renew.values(lease_until=Now() + lease_s).returning(runs.c.token)))
    moved = [progress for progress in held if progress.checkpoints and progress.lease.token in tokens]
    _insert_steps(connection, moved)
    _insert_events(connection, moved)
    if begun := [progress.lease.response_id for progress in moved if progress.has_begun]:
        is_queued = and_(responses.c.id.in_(begun), responses.c.status == "queued")
        connection.execute(update(responses).where(is_queued).values(status="in_progress"))
    return tokens


def release(connection: Connection, held: list[Progress]) -> None:
    """Save the checkpoints and offer the runs to other replicas. That does not count as a take-over."""
    tokens = advance(connection, held, lease_s=0)
    connection.execute(update(runs).where(runs.c.token.in_(tokens)).values(token="", takeovers=runs.c.takeovers - 1))


def end(connection: Connection, progress: Progress, ending: Ending) -> bool:
    """Returns whether the response now has this ending."""
    response_id = progress.lease.response_id
    if not connection.execute(delete(runs).where(runs.c.token == progress.lease.token)).rowcount:
        # An earlier attempt may have been committed without its caller hearing of it.
        return bool(connection.scalar(select(responses.c.body).where(responses.c.id == response_id)) == ending.body)
    connection.execute(
        update(responses).where(responses.c.id == response_id).values(expires_at=Now() + ending.keep_s),
        {"status": ending.status, "body": ending.body},
    )
    connection.execute(update(turns).where(turns.c.id == response_id), {"output": json.encode(ending.output)})
    _insert_events(connection, [progress])
    if ending.conversation_id:
        conversations.append(connection, ending.conversation_id, ending.conversation_items)
    return True


def free(connection: Connection, models: Collection[str], abandoned_s: float) -> list[str]:
    """The ids of some runs whose lease has lapsed.

    A run of another model is left for `abandoned_s` to the servers that share the database and have that model.
    """
    is_ours = or_(runs.c.model.is_(None), runs.c.model.in_(models))
    is_free = or_(and_(runs.c.lease_until <= Now(), is_ours), runs.c.lease_until <= Now() - abandoned_s)
    return list(connection.scalars(select(runs.c.response_id).where(is_free).limit(_CLAIMED_AT_ONCE)))


def probe(connection: Connection) -> None:
    """Changes nothing, but waits or fails wherever a renewal would."""
    connection.execute(update(runs).where(false()).values(token=""))


def claim(connection: Connection, response_id: str, lease_s: float, *, lapsed: bool) -> Claim | None:
    """Take a run: only if its lease has lapsed, or else from whoever holds it."""
    lease = Lease(response_id)
    change = update(runs).where(runs.c.response_id == response_id, *([runs.c.lease_until <= Now()] if lapsed else []))
    change = change.values(token=lease.token, lease_until=Now() + lease_s, takeovers=runs.c.takeovers + 1)
    if (run := connection.execute(change.returning(runs.c.model, runs.c.takeovers)).first()) is None:
        return None
    stored = select(responses.c.status, responses.c.background, responses.c.body).where(responses.c.id == response_id)
    steps = select(run_steps.c.steps).where(run_steps.c.response_id == response_id).order_by(run_steps.c.position)
    last = select(func.max(event_batches.c.last_sequence)).where(event_batches.c.response_id == response_id)
    last_sequence = connection.scalar(last)
    return Claim(
        lease,
        run.model,
        run.takeovers,
        Stored(*connection.execute(stored).one()),
        list(connection.scalars(steps)),
        -1 if last_sequence is None else last_sequence,
    )


def _checkpoints(held: list[Progress]) -> list[tuple[str, Checkpoint]]:
    return [(progress.lease.response_id, point) for progress in held for point in progress.checkpoints]


def _insert_steps(connection: Connection, held: list[Progress]) -> None:
    if rows := [{"response_id": key, "position": c.position, "steps": c.steps} for key, c in _checkpoints(held)]:
        connection.execute(insert_new(connection, run_steps), rows)


def _insert_events(connection: Connection, held: list[Progress]) -> None:
    points = [(key, point) for key, point in _checkpoints(held) if point.frames]
    if rows := [{"response_id": key, "last_sequence": c.last_sequence, "frames": c.frames} for key, c in points]:
        connection.execute(insert_new(connection, event_batches), rows)
