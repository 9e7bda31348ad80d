"""How much the store grows for a turn. It reads the database without knowing its tables."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sqlalchemy import Connection, MetaData, NullPool, create_engine

from benchmarks.agent_traffic.apis import STORED
from benchmarks.agent_traffic.setup import Setup, send_all
from benchmarks.agent_traffic.table import Row
from benchmarks.agent_traffic.traffic import REPLY_TOKENS
from tests.support.server import Server

_FACTOR, _ALLOWANCE = 3, 4000
_RELATIONS = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


def _value_bytes(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value.encode() if isinstance(value, str) else value)
    return 0 if value is None else 8


def _on_disk(connection: Connection) -> int:
    """Indexes included, once the log is written back and dead rows are free for use again."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("VACUUM")
        connection.exec_driver_sql("CHECKPOINT")
        return int(connection.exec_driver_sql(_RELATIONS).scalar_one())
    if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
        raise RuntimeError("SQLite was too busy for a checkpoint.")
    return Path(str(connection.engine.url.database)).stat().st_size


def _sizes(store: str) -> tuple[int, int]:
    """The bytes of all values, and the bytes on disk."""
    url = store.replace("postgresql:", "postgresql+psycopg:")
    with create_engine(url, isolation_level="AUTOCOMMIT", poolclass=NullPool).connect() as connection:
        (metadata := MetaData()).reflect(connection)
        rows = (row for table in metadata.tables.values() for row in connection.execute(table.select()))
        return sum(_value_bytes(value) for row in rows for value in row), _on_disk(connection)


def _growth(setup: Setup, server: Server, store: str, is_chained: bool) -> tuple[float, float, float]:
    """For each turn: the JSON of its new items, and the growth of the values and on disk."""
    traffic, count = setup.traffic, setup.sizes.growth_turns
    history = setup.history("ASCII", setup.sizes.history, f"growth {is_chained}")
    [reply] = send_all(server, [traffic.request(STORED, history)])
    before, new = _sizes(store), 0
    for step in islice(setup.traces.typical_steps("growth"), count):
        history.add(step)
        new += len(STORED.elements(history.exchanges[-1]))
        request = traffic.request(STORED, history)
        if is_chained:
            request = replace(request, body=STORED.next_body(history, traffic.tools, REPLY_TOKENS, reply.id))
        [reply] = send_all(server, [request])
    values, on_disk = (after - start for after, start in zip(_sizes(store), before, strict=True))
    return new / count, values / count, on_disk / count


def growth(setup: Setup, servers: list[Server], stores: list[str], database: str) -> Iterator[Row]:
    for is_chained, way in enumerate(("the whole history resent", "`previous_response_id`")):
        runs = [_growth(setup, *pair, bool(is_chained)) for pair in zip(servers, stores, strict=True)]
        new, values, on_disk = runs[0]
        bound = _FACTOR * new + _ALLOWANCE
        yield Row(
            f"Growth of {database} for a turn with {new / 1000:.1f} kB of new items, {way}",
            ". Baseline: ".join(f"{run[1] / 1000:,.1f} kB of values, {run[2] / 1000:,.1f} on disk" for run in runs),
            f"at most {bound / 1000:.1f} kB",
            max(values, on_disk) <= bound,
        )
