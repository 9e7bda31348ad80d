"""Lists of texts, such as a turn's input, in which each text and each beginning of a list is stored once per owner.

A list is a row of `prefixes`, which adds one text to a shorter list. So a history that is sent again with two more
items costs two more rows. An id is a hash of the owner and the content. Only the server computes ids, and no request
can name one.

A replica remembers nothing about what the store has: it asks within the transaction. On PostgreSQL a deletion can still
come between that question and the insertion. A foreign key then fails one of the two, and that one runs again.

The recursive queries use subqueries and no joins, for which PostgreSQL might scan a whole table at every step.
"""

from binascii import b2a_base64
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Raw, json
from sqlalchemy import Connection

from serve_app.store import plain
from serve_app.store.records import CachedItem

if TYPE_CHECKING:
    from hashlib import _Hash

Kind = Literal["input", "echo", "files"]

_DIGEST_BYTES = 32
_PIECE_BYTES = 2047
_split = json.Decoder(list[Raw]).decode


def _fed(state: "_Hash", data: bytes) -> bytes:
    """Adds data to a hash and returns the digest.

    For a longer piece, hashlib releases the interpreter's lock, and the event loop would wait to get it back.
    """
    for start in range(0, len(data), _PIECE_BYTES):
        state.update(data[start : start + _PIECE_BYTES])
    return state.digest()


def content_hash(value: Any) -> bytes:
    digest = _fed(sha256(), json.encode(value))
    if type(value) is CachedItem:
        value.digest = digest
    return digest


def _id(digest: bytes) -> str:
    return b2a_base64(digest)[:22].decode()  # 132 bits


class TextList:
    """A list of JSON values that is about to be stored. It must not be empty."""

    def __init__(self, owner: str, values: Sequence[Any]) -> None:
        self._values = values
        self._owner = sha256(owner.encode()).digest()
        self._digests = b"".join([getattr(value, "digest", None) or content_hash(value) for value in values])
        count = len(values)
        steps_back = {*range(5), *(2**power for power in range(count.bit_length()))}
        self.landmarks = dict(self._prefix_ids(sorted(count - back for back in steps_back if back < count)))
        """The ids of some of its prefixes, by rising length: the longest few, and ever fewer before them."""
        self.id = self.landmarks[count]

    def rows_after(self, length: int) -> Iterator[tuple[str, str | None, str, Any]]:
        """For each longer prefix: its id, its parent's id, and its last text's id and value."""
        parent = self.landmarks.get(length)
        for end, prefix in self._prefix_ids(range(length + 1, len(self._values) + 1)):
            digest = self._digests[(end - 1) * _DIGEST_BYTES : end * _DIGEST_BYTES]
            yield prefix, parent, _id(sha256(self._owner + digest).digest()), self._values[end - 1]
            parent = prefix

    def _prefix_ids(self, lengths: Iterable[int]) -> Iterator[tuple[int, str]]:
        state, done = sha256(self._owner), 0
        for length in lengths:
            yield length, _id(_fed(state, self._digests[done * _DIGEST_BYTES : length * _DIGEST_BYTES]))
            done = length


def add(connection: Connection, uses: list[tuple[str, Kind, TextList]]) -> None:
    """Stores what is missing of each list, and notes which turn uses it."""
    lists = {each.id: each for _, _, each in uses}.values()
    asked = {prefix for each in lists for prefix in each.landmarks.values()}
    stored = plain.listed(connection, "SELECT LISTED(id) FROM prefixes WHERE id IN ({})", asked)
    texts: dict[str, Any] = {}
    prefixes: dict[str, tuple[str, str | None, str]] = {}
    for each in lists:
        known = max((length for length, prefix in each.landmarks.items() if prefix in stored), default=0)
        for prefix, parent, text, value in each.rows_after(known):
            texts[text], prefixes[prefix] = value, (prefix, parent, text)
    # In the order of their ids, so that two replicas which insert the same texts do not deadlock.
    rows = [(text, json.encode(texts[text])) for text in sorted(texts)]
    plain.write(connection, "INSERT INTO texts (id, data) VALUES {} ON CONFLICT DO NOTHING", rows)
    insert = "INSERT INTO prefixes (id, parent_id, text_id) VALUES {} ON CONFLICT DO NOTHING"
    plain.write(connection, insert, list(prefixes.values()))
    named = [(turn_id, kind, each.id) for turn_id, kind, each in uses]
    plain.write(connection, "INSERT INTO uses (turn_id, kind, prefix_id) VALUES {}", named)


def read(connection: Connection, kind: Kind, turn_ids: Collection[str]) -> dict[str, list[bytes]]:
    """Returns the JSON texts of the turns that have a list of this kind. The caller must have checked their owner."""
    query = """
        WITH RECURSIVE chain (turn_id, prefix_id, depth) AS (
            SELECT turn_id, prefix_id, 0 FROM uses WHERE kind = ? AND turn_id IN ({})
            UNION ALL
            SELECT turn_id, (SELECT parent_id FROM prefixes WHERE id = prefix_id), depth + 1
            FROM chain WHERE prefix_id IS NOT NULL
        )
        SELECT turn_id, LISTED(depth), JOINED(data) FROM (
            SELECT turn_id, depth,
                (SELECT data FROM texts WHERE id = (SELECT text_id FROM prefixes WHERE id = prefix_id)) AS data
            FROM chain WHERE prefix_id IS NOT NULL
        ) AS found
        GROUP BY turn_id"""
    found = {}
    for turn_id, depths, joined in plain.rows_for(connection, query, turn_ids, kind):
        by_depth = dict(zip(map(int, depths.split(",")), _split(b"[%b]" % joined), strict=True))
        found[turn_id] = [bytes(by_depth[depth]) for depth in reversed(range(len(by_depth)))]
    return found


def release(connection: Connection, kind: Kind, turn_ids: Collection[str]) -> None:
    """Ends the turns' use of their lists, and deletes what has no user left. The caller must hold the deletion lock."""
    change = "DELETE FROM uses WHERE kind = ? AND turn_id IN ({}) RETURNING prefix_id"
    ends = {prefix for (prefix,) in plain.rows_for(connection, change, turn_ids, kind)}
    # From each end back to a prefix that is used or has another branch. The next round looks at that one again.
    query = """
        WITH RECURSIVE unused (id, parent_id, text_id) AS (
            SELECT id, parent_id, text_id FROM prefixes AS own WHERE id IN ({})
            AND (SELECT 1 FROM uses WHERE prefix_id = own.id LIMIT 1) IS NULL
            AND (SELECT 1 FROM prefixes WHERE parent_id = own.id LIMIT 1) IS NULL
            UNION ALL
            SELECT parent_id,
                (SELECT parent_id FROM prefixes WHERE id = unused.parent_id),
                (SELECT text_id FROM prefixes WHERE id = unused.parent_id)
            FROM unused WHERE parent_id IS NOT NULL
            AND (SELECT 1 FROM uses WHERE prefix_id = unused.parent_id LIMIT 1) IS NULL
            AND (SELECT 1 FROM prefixes WHERE parent_id = unused.parent_id AND id <> unused.id LIMIT 1) IS NULL
        )
        SELECT LISTED(id), LISTED(parent_id), LISTED(text_id) FROM unused"""
    texts: set[str] = set()
    while ends:
        rows = plain.rows_for(connection, query, ends)
        unused, parents, named = ([key for row in rows if row[i] for key in row[i].split(",")] for i in range(3))
        plain.change(connection, "DELETE FROM prefixes WHERE id IN ({})", unused)  # Each comes before its parent.
        texts.update(named)
        ends = set(parents).difference(unused)
    change = "DELETE FROM texts WHERE id IN ({}) AND (SELECT 1 FROM prefixes WHERE text_id = texts.id LIMIT 1) IS NULL"
    plain.change(connection, change, texts)
