"""The tables as the newest migration leaves them. JSON is kept as bytes, since PostgreSQL's text cannot hold NUL."""

from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy.schema import Index, UniqueConstraint

metadata = MetaData()

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

conversations = Table(
    "conversations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("metadata", LargeBinary, nullable=False),
    Column("length", Integer, nullable=False),  # How many items were ever added.
    Column("deleted", Boolean, nullable=False, index=True),
)

conversation_items = Table(
    "conversation_items",
    metadata,
    Column("conversation_id", ForeignKey("conversations.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("id", Text, nullable=False),
    Column("item", LargeBinary, nullable=False),
    UniqueConstraint("conversation_id", "id", name="uq_conversation_items_id"),
)

# A turn is what one response added to its context. It outlives the response while a later turn builds on it.
turns = Table(
    "turns",
    metadata,
    Column("id", Text, primary_key=True),
    Column("parent_id", ForeignKey("turns.id"), index=True),
    Column("conversation_id", ForeignKey("conversations.id"), index=True),
    Column("conversation_length", Integer),
    Column("input", LargeBinary, nullable=False),  # Empty if `uses` names it.
    Column("output", LargeBinary),
)

# `marks.py` explains the owner and the expiry of a response in format 2, and `packing.py` its body.
responses = Table(
    "responses",
    metadata,
    Column("id", ForeignKey("turns.id"), primary_key=True),
    Column("owner", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("background", Boolean, nullable=False),
    Column("expires_at", Double, index=True),  # Null while it runs.
    Column("body", LargeBinary, nullable=False),
)

event_batches = Table(
    "event_batches",
    metadata,
    Column("response_id", ForeignKey("responses.id", ondelete="CASCADE"), primary_key=True),
    Column("last_sequence", Integer, primary_key=True),
    Column("frames", LargeBinary, nullable=False),
)

# A response has a row here for as long as it runs. Only the holder of the token may write to the response.
runs = Table(
    "runs",
    metadata,
    Column("response_id", ForeignKey("responses.id", ondelete="CASCADE"), primary_key=True),
    Column("token", Text, nullable=False, index=True),
    Column("model", Text),  # The model that a replica must serve to continue the run. Null if none can.
    Column("lease_until", Double, nullable=False),
    Column("takeovers", Integer, nullable=False),
)

run_steps = Table(
    "run_steps",
    metadata,
    Column("response_id", ForeignKey("runs.response_id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("steps", LargeBinary, nullable=False),
)

# An item, a file, a list of tools or instructions, as JSON. The id is a hash of that and of the owner.
texts = Table(
    "texts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# A list of texts, as a shorter list and one more text. The id is a hash of all its texts and of the owner.
prefixes = Table(
    "prefixes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("parent_id", ForeignKey("prefixes.id"), index=True),
    Column("text_id", ForeignKey("texts.id"), nullable=False, index=True),
    sqlite_with_rowid=False,
)

# The list that is a turn's input, the one that its response echoes, and the files of a turn or a conversation's item.
# A foreign key to `turns` would have made the migration wait for that table's writers.
uses = Table(
    "uses",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("prefix_id", ForeignKey("prefixes.id"), nullable=False, index=True),
    sqlite_with_rowid=False,
)

# Each writer has rows of its own, so that replicas never wait for each other here. Readers add them up.
usage = Table(
    "usage",
    metadata,
    Column("hour", BigInteger, primary_key=True),  # Its start, in seconds since the epoch.
    Column("owner", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("writer", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
)

recordings = Table(
    "recordings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
    Column("summary", LargeBinary, nullable=False),
    Column("data", LargeBinary, nullable=False),  # Compressed with zlib.
    Index("ix_recordings_owner", "owner", "at", "size"),
)

# Every id by which a client may know a recorded request, as a hash, since a client chooses some of them.
recording_ids = Table(
    "recording_ids",
    metadata,
    Column("known_as", Text, primary_key=True),
    Column("recording_id", ForeignKey("recordings.id", ondelete="CASCADE"), primary_key=True, index=True),
    sqlite_with_rowid=False,
)

# Chat completions with `store: true`. Their messages are a list in `uses`.
completions = Table(
    "completions",
    metadata,
    Column("id", Text, primary_key=True),  # A hash of the owner and of the id that the client knows.
    Column("owner", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
    Column("model", Text, nullable=False),
    Column("metadata", Text, nullable=False),  # One hash for each pair, by which lists are filtered.
    Column("body", LargeBinary, nullable=False),
    Index("ix_completions_owner", "owner", "created_at"),
)

# What was uploaded for a batch, or came of one. It is not visible until `body` is set.
uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
    Column("purpose", Text, nullable=False),
    Column("body", LargeBinary),
    Index("ix_uploads_owner", "owner", "created_at"),
)

upload_chunks = Table(
    "upload_chunks",
    metadata,
    Column("upload_id", ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, index=True),  # Null until it has ended.
    Column("body", LargeBinary, nullable=False),
    Column("limits", LargeBinary),  # What the `authenticate` hook granted its creator.
    Column("cancelling_at", BigInteger),
    Column("token", Text, nullable=False),
    Column("lease_until", Double, nullable=False),
    Index("ix_batches_owner", "owner", "created_at"),
)

# The lines of a batch that has not ended. `data` is the request until there is a `failed`, and then the result.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("prefix", LargeBinary, nullable=False),  # Lines that begin alike are next to each other in its order.
    Column("size", Integer, nullable=False),
    Column("failed", Boolean),
    Column("data", LargeBinary, nullable=False),
    Index("ix_batch_lines_order", "batch_id", "prefix", "number"),
)
