import tracemalloc

import msgspec
import pytest

from deployments.contracts.request import Message, ToolCall
from deployments.runtime.memory import DEFAULT_CACHE_MIB, Cache, CacheStats, digest_of, limit_caches, size_of


@pytest.fixture
def one_mib():
    limit_caches(1)
    yield
    limit_caches(DEFAULT_CACHE_MIB)


@pytest.mark.usefixtures("one_mib")
def test_caches_share_one_bound_and_no_entries():
    one, other = Cache("test one"), Cache("test other")
    one.put("used", 1, 100_000)
    one.put("unused", 2, 100_000)
    for key in range(20):
        assert one.get("absent", "used") == 1
        other.put(key, key, 100_000)
    other.put("huge", 3, 200_000)
    assert (one.get("unused"), other.get("used"), other.get("huge"), other.get(19)) == (None, None, None, 19)
    assert one.stats == CacheStats(hits=20, misses=1, bytes=100_450)
    assert 0.4 * 2**20 < one.stats.bytes + other.stats.bytes <= 0.5 * 2**20
    one.put("used", 4, 1000)
    assert one.stats.bytes == 1450
    one.discard("used")
    assert one.stats.bytes == 0


@pytest.mark.parametrize("text", ["tide ", "tide → ", "潮水", "😀 tide"])
def test_a_size_is_what_python_allocated(text):
    tracemalloc.start()
    messages = [Message("user", f"{n}{text * 200}", tool_calls=[ToolCall(f"{n}a", "f", "{}")]) for n in range(200)]
    size = size_of(messages, is_sent=True)
    msgspec.msgpack.encode(messages)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size == pytest.approx(held, rel=0.05)


def test_values_that_a_template_prints_differently_have_different_digests():
    values = [1, True, 1.0, "1", None, float("nan"), 2**70, 2**70 + 1, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert len({digest_of([value]) for value in values}) == len(values)
