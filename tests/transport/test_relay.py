import asyncio
import random

import msgspec
import pytest

from deployments.contracts.errors import BatonError, ContextOverflow, Lost
from deployments.transport import relay
from deployments.transport.relay import Receiver, Sender
from tests.support.local import Call, until


class Item(msgspec.Struct, array_like=True, tag=0):
    value: int | str


class Collected:
    def __init__(self):
        self.values, self.ends = [], []

    def put(self, item):
        self.values.append(item.value)

    def end(self, error):
        self.ends.append(error)


class Link:
    def __init__(self, delay=lambda: 0):
        self.sender, self.receiver, self.calls, self._delay = Sender(), Receiver(Item), [], delay

    def open(self, work, sink=None):
        sink = sink or Collected()
        sink.key = self.receiver.open(self._call, work, sink)
        return sink

    def _call(self, address, work):
        self.calls.append(Call(self.sender.stream(address, work), self._delay))
        return self.calls[-1]

    def is_idle(self):
        return not (self.sender._lanes or self.receiver._calls or self.receiver._requests)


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


async def test_one_call_carries_the_items_of_all():
    link = Link()
    sinks = [link.open(counting(50)) for _ in range(20)]
    await until(link.is_idle)
    assert all(sink.values == list(range(50)) and sink.ends == [None] for sink in sinks)
    assert link.calls[0].count <= 52
    assert [call.count for call in link.calls[1:]] == [1] * 19


@pytest.mark.parametrize("seed", range(60))
async def test_cancelling_at_random_costs_the_others_nothing(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(relay, "FRAME_BYTES", chance.choice([5, 64, 1 << 20]))
    link = Link(delay=lambda: chance.randrange(6))
    wanted, cancelled = {}, {}
    for _ in range(25):
        count = chance.randrange(30)
        wanted[link.open(counting(count, lambda: chance.randrange(3)))] = list(range(count))
        for _ in range(chance.randrange(8)):
            await asyncio.sleep(0)
        running = [sink for sink in wanted if not sink.ends and sink not in cancelled]
        if running and chance.random() < 0.4:
            victim = chance.choice([running[0], chance.choice(running)])  # The oldest is the likeliest carrier.
            link.receiver.cancel(victim.key)
            cancelled[victim] = list(victim.values)
    await until(link.is_idle)
    assert cancelled
    for sink, values in wanted.items():
        assert (sink.values, sink.ends) == ((cancelled[sink], []) if sink in cancelled else (values, [None]))


async def test_a_running_request_goes_on_at_once_when_the_carrier_is_cancelled():
    link = Link(delay=lambda: 50)
    carrier, other = link.open(forever), link.open(forever)
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    link.receiver.cancel(carrier.key)
    await until(lambda: other.values)
    assert (carrier.values, other.values) == ([], ["first"])
    link.receiver.cancel(other.key)
    await until(link.is_idle)


async def test_a_call_that_is_dropped_without_being_closed_still_stops_its_work():
    sender, stopped = Sender(), asyncio.Event()

    async def work(put):
        try:
            await forever(put)
        finally:
            stopped.set()

    frames = sender.stream(("caller", 0), work)

    async def read_one():
        await anext(frames)

    await asyncio.create_task(read_one())
    await until(stopped.is_set)
    assert not sender._lanes


@pytest.mark.parametrize(
    ("raised", "kind", "message", "param"),
    [
        (ContextOverflow("too long", "prompt"), ContextOverflow, "too long", "prompt"),
        (KeyError("a secret"), BatonError, "The server failed while generating the reply.", None),
    ],
)
async def test_an_error_ends_only_its_own_request(raised, kind, message, param):
    async def failing(put):
        put(Item("before"))
        raise raised

    link = Link()
    failed, other = link.open(failing), link.open(counting(20))
    await until(link.is_idle)
    [error] = failed.ends
    assert (failed.values, type(error), error.message, error.param) == (["before"], kind, message, param)
    assert (other.values, other.ends) == (list(range(20)), [None])


async def test_a_faulty_sink_ends_only_its_own_request():
    class Faulty(Collected):
        def put(self, item):
            raise ZeroDivisionError

    link = Link()
    other, faulty = link.open(counting(20)), link.open(forever, Faulty())
    await until(link.is_idle)
    assert [type(error) for error in faulty.ends] == [BatonError]
    assert other.values == list(range(20))


async def test_an_item_that_cannot_be_read_ends_only_its_own_request():
    async def wrong(put):
        put(Item(None))

    link = Link()
    other, faulty = link.open(counting(20)), link.open(wrong)
    await until(link.is_idle)
    assert [type(error) for error in faulty.ends] == [BatonError]
    assert (other.values, other.ends) == (list(range(20)), [None])


async def test_a_call_that_breaks_off_ends_its_request():
    link = Link()
    sink = link.open(forever)
    await until(lambda: sink.values)
    link.calls[0].cancel()
    await until(link.is_idle)
    assert [type(error) for error in sink.ends] == [Lost]


async def test_an_item_larger_than_a_frame_arrives_whole():
    text = "é\n" * relay.FRAME_BYTES

    async def work(put):
        put(Item(text))

    link = Link()
    sink = link.open(work)
    await until(link.is_idle)
    assert sink.values == [text]
    assert link.calls[0].count > 3
