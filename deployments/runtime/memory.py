"""The caches of a replica. They share one bound in bytes, the setting `cache_mib`, and one order of eviction."""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from sys import getsizeof
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from msgspec import Struct, msgpack
from msgspec.structs import astuple

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

DEFAULT_CACHE_MIB = 512
VISION_CACHE_MIB = 4096
_ENTRY_BYTES = 450
"""What the table spends on an entry, with a digest as its key."""
_ENTRIES_SHARE = 0.5
"""The rest of the setting is for the gaps that evictions leave in the heap, and for the requests in progress."""
_LARGEST_SHARE = 4
"""An entry may take a quarter of what all may, so that one cannot evict all others."""


@dataclass
class CacheStats:
    hits: int = 0
    misses: int = 0
    bytes: int = 0


STATS: dict[str, CacheStats] = {}
"""By the name of the cache, which is its label in `/metrics`."""


class _Entries(LRUCache[tuple["Cache[Any, Any]", Hashable], tuple[Any, int]]):
    """The entries of all caches. Each is a value and its size."""

    def __init__(self, mib: float) -> None:
        super().__init__(int(mib * 2**20 * _ENTRIES_SHARE), lambda entry: entry[1])

    def __delitem__(self, key: tuple["Cache[Any, Any]", Hashable]) -> None:
        key[0].stats.bytes -= self[key][1]
        super().__delitem__(key)


_lock = threading.Lock()
_entries = _Entries(DEFAULT_CACHE_MIB)


def limit_caches(mib: float) -> None:
    """Empty this process's caches and set their bound."""
    global _entries
    with _lock:
        _entries = _Entries(mib)
        for stats in STATS.values():
            stats.bytes = 0


class Cache(Generic[Key, Value]):
    """Any thread may use it. Values are shared between requests, so nothing may change them."""

    def __init__(self, name: str) -> None:
        self.stats = STATS.setdefault(name, CacheStats())

    def get(self, *keys: Key) -> Value | None:
        """The value of the first key that has one. It counts as one look-up."""
        with _lock:
            for key in keys:
                try:
                    value: Value = _entries[self, key][0]
                except KeyError:
                    continue
                self.stats.hits += 1
                return value
            self.stats.misses += 1
        return None

    def put(self, key: Key, value: Value, size: int | None = None) -> None:
        """`size` is the bytes of the value, and of a key that is larger than a digest. The default is `size_of`."""
        size = _ENTRY_BYTES + (size_of(value) if size is None else size)
        with _lock:
            _entries.pop((self, key), None)
            if size <= _entries.maxsize // _LARGEST_SHARE:
                _entries[self, key] = value, size
                self.stats.bytes += size

    def discard(self, key: Key) -> None:
        with _lock:
            _entries.pop((self, key), None)


def size_of(value: Any, *, is_sent: bool = False, without: Iterable[Any] = ()) -> int:
    """The bytes that a value and all that it holds take in memory. An object that occurs twice counts once.

    Set `is_sent` for a value that will be encoded for another stage. Python then keeps a UTF-8 copy beside each of its
    strings that is not ASCII. The objects in `without` are counted elsewhere.
    """
    total, seen, pending = 0, set(map(id, without)), [value]
    while pending:
        item = pending.pop()
        if item is None or id(item) in seen:
            continue
        seen.add(id(item))
        total += getsizeof(item)
        if isinstance(item, str):
            total += len(item.encode(errors="surrogatepass")) if is_sent and not item.isascii() else 0
        elif isinstance(item, Struct):
            pending += astuple(item)
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += [element for element in item if id(element) not in seen]
    return total


def digest_of(value: Any) -> bytes:
    """A key for JSON values and structs. Unlike `==`, it tells 1 from true, and one order of keys from another."""
    try:
        return sha256(msgpack.encode(value)).digest()
    except OverflowError:  # A client's JSON may hold an integer of more than 64 bits.
        return sha256(repr(value).encode()).digest()
