"""Calls over channels: batching, cancelling, faults, draining and limits."""

import asyncio
import random
import ssl
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace
from ray.serve.exceptions import BackPressureError

from deployments.contracts.errors import BatonError, ContextOverflow, Lost, RequestTooLarge, Unavailable
from deployments.transport import connection, pool, server, tcp
from deployments.transport.envelope import new_call
from deployments.transport.pool import ChannelPool, Endpoint, Replica
from deployments.transport.serve import ServeDeployment
from deployments.transport.server import ChannelServer
from deployments.transport.slots import Limits
from tests.support.channels import MemoryDeployment
from tests.support.local import until
from tests.support.postgres import certify


class Item(msgspec.Struct, array_like=True):
    value: int | str


class Collected:
    def __init__(self):
        self.values, self.ends = [], []

    def put(self, item):
        self.values.append(item.value)

    def end(self, error):
        self.ends.append(error)


class Link:
    """A caller and its replicas. A call names the coroutine function that is to serve it."""

    def __init__(self, replicas=1, limits=Limits, **options):
        self._works = []
        self.servers = [ChannelServer("Test", {"run": self._run}, limits) for _ in range(replicas)]
        self.deployment = MemoryDeployment(*self.servers, **options)
        self.pool = ChannelPool(self.deployment, Item)

    async def _run(self, call, send):
        await self._works[int(call.model)](send)

    async def connected(self):
        self.pool.start()
        await until(lambda: len(self.pool._usable) == len(self.servers))
        return self

    def open(self, work, sink=None, pool=None, **fields):
        sink = sink or Collected()
        self._works.append(work)
        call = replace(new_call("run", str(len(self._works) - 1), Item(0), None, {}), **fields)
        sink.cancel = (pool or self.pool).open(call, sink).cancel
        return sink

    def counts(self):
        return [server.slots.count for server in self.servers]


def counting(count, pause=lambda: 1):
    async def work(put):
        for value in range(count):
            put(Item(value))
            for _ in range(pause()):
                await asyncio.sleep(0)

    return work


async def forever(put):
    put(Item("first"))
    await asyncio.Event().wait()


async def ended(*sinks):
    await until(lambda: all(sink.ends for sink in sinks))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(pool, "RECONNECT_S", 0.001)


async def test_the_items_of_all_calls_share_frames():
    link = await Link().connected()
    sinks = [link.open(counting(50)) for _ in range(20)]
    await ended(*sinks)
    assert all(sink.values == list(range(50)) and sink.ends == [None] for sink in sinks)
    assert link.deployment.wires[0].writes <= 53


@pytest.mark.parametrize("seed", range(30))
async def test_cancelling_at_random_costs_the_others_nothing(seed):
    chance = random.Random(seed)
    size = chance.choice([1, 7, 10**6])
    link = Link(split=lambda data: [data[start : start + size] for start in range(0, len(data), size)])
    wanted, cancelled = {}, {}
    for _ in range(25):
        count = chance.randrange(30)
        wanted[link.open(counting(count, lambda: chance.randrange(3)))] = list(range(count))
        for _ in range(chance.randrange(8)):
            await asyncio.sleep(0)
        running = [sink for sink in wanted if not sink.ends and sink not in cancelled]
        if running and chance.random() < 0.4:
            (victim := chance.choice(running)).cancel()
            cancelled[victim] = list(victim.values)
    await ended(*wanted.keys() - cancelled.keys())
    await until(lambda: link.counts() == [0])
    assert cancelled
    for sink, values in wanted.items():
        assert (sink.values, sink.ends) == ((cancelled[sink], []) if sink in cancelled else (values, [None]))


async def test_cancelling_stops_the_work():
    link = Link()
    sink = link.open(forever)
    await until(lambda: sink.values)
    assert link.counts() == [1]
    sink.cancel()
    await until(lambda: link.counts() == [0])


class NewerError(ContextOverflow):
    pass


def raising(error):
    async def work(put):
        raise error

    return work


def sending(value):
    async def work(put):
        put(Item(value))
        await forever(put)

    return work


@pytest.mark.parametrize(
    ("work", "fields", "kind", "words"),
    [
        (raising(NewerError("too long", "prompt")), {}, ContextOverflow, "too long"),
        (raising(ContextOverflow("half \udbfe a pair", "prompt")), {}, ContextOverflow, "half ? a pair"),
        (raising(KeyError("a secret")), {}, BatonError, "The server failed on this request."),
        (raising(asyncio.CancelledError()), {}, Unavailable, "cancelled inside the server"),
        (sending(object()), {}, BatonError, "The server failed on this request."),
        (sending(None), {}, Unavailable, "Expected `int | str`, got `None`"),
        (forever, {"version": 99}, Unavailable, "version 99"),
        (forever, {"method": "embed"}, Unavailable, "no method `embed`"),
    ],
)
async def test_a_fault_ends_only_its_own_call(work, fields, kind, words):
    link = Link()
    failed, other = link.open(work, **fields), link.open(counting(20))
    await ended(failed, other)
    await until(lambda: link.counts() == [0])
    [error] = failed.ends
    assert (failed.values, type(error), error.param) == ([], kind, "prompt" if kind is ContextOverflow else None)
    assert words in error.message
    assert (other.values, other.ends) == (list(range(20)), [None])


async def test_a_faulty_sink_ends_only_its_own_call():
    class Faulty(Collected):
        def put(self, item):
            raise ZeroDivisionError

    link = Link()
    other, faulty = link.open(counting(20)), link.open(forever, Faulty())
    await ended(other, faulty)
    await until(lambda: link.counts() == [0])
    assert ([type(error) for error in faulty.ends], other.values) == ([BatonError], list(range(20)))


async def test_a_body_has_a_limit(monkeypatch):
    monkeypatch.setattr(pool, "MAX_BODY_BYTES", 1)
    with pytest.raises(RequestTooLarge):
        Link().open(forever)


async def test_a_broken_connection_ends_its_calls_at_both_ends_and_is_made_again(quick):
    link = Link()
    sink = link.open(forever)
    await until(lambda: sink.values)
    link.deployment.cut()
    await ended(sink)
    assert ([type(error) for error in sink.ends], link.counts()) == ([Lost], [0])
    await ended(later := link.open(counting(1)))
    assert later.ends == [None]


async def test_a_frozen_replica_is_avoided_and_then_given_up_and_a_slow_one_is_not(quick):
    link = await Link(2).connected()
    sinks = [link.open(forever), link.open(forever)]
    await until(lambda: link.counts() == [1, 1])
    link.deployment.wires[0].is_frozen = True
    frozen = link.pool._usable["0"]
    while frozen.silent_beats <= pool.SUSPECT_BEATS:  # noqa: ASYNC110
        await asyncio.sleep(0)
    sinks += [link.open(forever) for _ in range(4)]
    await until(lambda: link.counts() == [0, 5])
    await asyncio.sleep(0.2)
    assert [type(error) for sink in sinks for error in sink.ends] == [Lost]


async def test_the_calls_of_a_frozen_caller_are_cancelled(quick, monkeypatch):
    monkeypatch.setattr(server, "MAX_SILENT_BEATS", 5)
    link = Link()
    link.open(forever)
    await asyncio.sleep(0.15)
    assert link.counts() == [1]
    link.pool._usable["0"]._transport.is_frozen = True
    await until(lambda: link.counts() == [0])


async def test_a_caller_sees_the_load_that_others_cause(quick):
    link = await Link(2).connected()
    other = ChannelPool(MemoryDeployment(link.servers[0]), Item)
    for _ in range(5):
        link.open(forever, pool=other)
    await until(lambda: link.pool._usable["0"].load == 5)
    for _ in range(5):
        link.open(forever)
    await until(lambda: sum(link.counts()) == 10)
    assert link.counts() == [5, 5]


@pytest.mark.parametrize("is_unlisted", [True, False])
async def test_a_draining_replica_finishes_its_calls_and_gets_no_new_one(is_unlisted):
    """Without Serve's controller, the caller hears of it only from the replica."""
    link, may_end = await Link(2).connected(), asyncio.Event()

    async def held(put):
        await may_end.wait()
        put(Item("last"))

    sinks = [link.open(held), link.open(held)]
    await until(lambda: link.counts() == [1, 1])
    if is_unlisted:
        link.deployment.set_replicas(link.servers[1])
    draining = asyncio.create_task(link.servers[0].drain())
    await until(lambda: list(link.pool._usable) == ["1"])
    sinks += [link.open(held) for _ in range(3)]
    await asyncio.sleep(0.12)
    assert (link.counts(), draining.done()) == ([1, 4], False)
    may_end.set()
    await asyncio.wait_for(draining, 2)
    assert [(sink.values, sink.ends) for sink in sinks] == [(["last"], [None])] * 5


async def test_without_replicas_each_waiting_call_is_a_demand():
    link = Link()
    link.deployment.set_replicas()
    first, *others = [link.open(counting(1)) for _ in range(3)]
    await until(lambda: link.deployment.demands == 3)
    first.cancel()
    await until(lambda: link.deployment.demands == 2)
    link.deployment.set_replicas(*link.servers)
    await ended(*others)
    assert (link.deployment.demands, len(link.deployment.calls), first.ends) == (0, 2, [])


async def test_replicas_without_channels_are_named_as_the_cause():
    link = Link()
    link.deployment.watch = lambda on_change: on_change({"old": Replica(None)})
    await ended(sink := link.open(forever))
    assert "different releases" in sink.ends[0].message


async def test_serves_limits_on_a_replica_hold():
    link = Link(limits=lambda: Limits(max_ongoing_requests=1, max_queued_requests=2))
    running, leaving, waiting, refused = (link.open(forever) for _ in range(4))
    await ended(refused)
    assert (running.values, leaving.values, waiting.values, link.counts()) == (["first"], [], [], [3])
    leaving.cancel()
    await until(lambda: link.counts() == [2])
    assert not waiting.values
    running.cancel()
    await until(lambda: waiting.values)
    assert (type(refused.ends[0]), link.counts()) == (Unavailable, [1])


async def test_a_full_replica_is_passed_over_whatever_the_caller_prefers():
    link = await Link(2, limits=lambda: Limits(max_ongoing_requests=2)).connected()
    link._works.append(forever)
    for _ in range(4):
        link.pool.open(new_call("run", "0", Item(0), None, {}), Collected(), choose=min)
    await until(lambda: sum(link.counts()) == 4)
    assert link.counts() == [2, 2]


async def test_serves_refusal_is_reported_also_when_cancelling_raises_it_again():
    class Refused:
        def __await__(self):
            self.cancel()

        def cancel(self):
            raise BackPressureError(num_queued_requests=1, max_queued_requests=1)

    with pytest.raises(Unavailable, match="overloaded"):
        await ServeDeployment(SimpleNamespace(ping=SimpleNamespace(remote=Refused))).demand_replica()


async def test_the_load_for_autoscaling_is_a_mean_over_time(monkeypatch):
    clock = iter([0, 1, 1, 2, 4, 10, 12])
    monkeypatch.setattr("deployments.transport.slots.monotonic", lambda: next(clock))
    slots = Link().servers[0].slots
    async with slots, slots:
        pass
    assert (slots.take_mean(), slots.take_mean()) == ((2 * 1 + 1 * 2) / 10, 0)


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
async def listening(request, monkeypatch, tmp_path):
    """A link over real sockets, and its port."""
    monkeypatch.setenv("RAY_USE_TLS", str(int(request.param)))
    certificate, key = certify(tmp_path, "localhost")
    for name, file in {"CA_CERT": certificate, "SERVER_CERT": certificate, "SERVER_KEY": key}.items():
        monkeypatch.setenv(f"RAY_TLS_{name}", str(file))
    link = Link()
    listener = await tcp.listen("127.0.0.1", link.servers[0].accept)
    link.port, link.is_tls = listener.sockets[0].getsockname()[1], request.param
    link.deployment.watch = lambda report: report({"0": Replica(Endpoint("", 0, link.servers[0].secret))})
    link.deployment.connect = lambda _, protocol: tcp.connect("localhost", link.port, protocol)
    yield link
    listener.close()
    link.pool._set_replicas({})
    await link.servers[0].drain()


async def test_a_large_item_arrives_whole_over_a_socket(listening):
    sink = listening.open(sending(text := "é\n" * 2**20))
    await until(lambda: len(sink.values) == 2)
    sink.cancel()
    assert sink.values == [text, "first"]
    [caller] = listening.servers[0].callers
    assert bool(caller._transport.get_extra_info("peercert")) == listening.is_tls


async def test_a_connection_without_the_secret_is_closed_unanswered(listening):
    context = tcp.tls_context(ssl.PROTOCOL_TLS_CLIENT)
    reader, writer = await asyncio.open_connection("localhost", listening.port, ssl=context)
    writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
    answer = b""
    with suppress(ConnectionError):
        answer = await asyncio.wait_for(reader.read(), 10)
    writer.close()
    assert (answer, listening.servers[0].callers) == (b"", set())
