"""Format 3: usage, recordings, chat completions and batches. It adds empty tables and touches no other."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    counts = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    op.create_table(
        "usage",
        Column("hour", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("owner", "model", "writer")),
        *(Column(name, BigInteger, nullable=False) for name in counts),
    )
    op.create_table(
        "recordings",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("at", Double, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
        *(Column(name, LargeBinary, nullable=False) for name in ("summary", "data")),
        Index("ix_recordings_owner", "owner", "at", "size"),
    )
    op.create_table(
        "recording_ids",
        Column("known_as", Text, primary_key=True),
        Column("recording_id", Text, ForeignKey("recordings.id", ondelete="CASCADE"), primary_key=True, index=True),
        sqlite_with_rowid=False,
    )
    _owned(
        "completions",
        Column("expires_at", Double, nullable=False, index=True),
        *(Column(name, Text, nullable=False) for name in ("model", "metadata")),
        Column("body", LargeBinary, nullable=False),
    )
    _owned(
        "uploads",
        Column("expires_at", Double, nullable=False, index=True),
        Column("purpose", Text, nullable=False),
        Column("body", LargeBinary),
    )
    op.create_table(
        "upload_chunks",
        Column("upload_id", Text, ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    _owned(
        "batches",
        Column("expires_at", Double, index=True),
        Column("body", LargeBinary, nullable=False),
        Column("limits", LargeBinary),
        Column("cancelling_at", BigInteger),
        Column("token", Text, nullable=False),
        Column("lease_until", Double, nullable=False),
    )
    op.create_table(
        "batch_lines",
        Column("batch_id", Text, ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("prefix", LargeBinary, nullable=False),
        Column("size", Integer, nullable=False),
        Column("failed", Boolean),
        Column("data", LargeBinary, nullable=False),
        Index("ix_batch_lines_order", "batch_id", "prefix", "number"),
    )


def _owned(name: str, *columns: Column[Any]) -> None:
    op.create_table(
        name,
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        *columns,
        Index(f"ix_{name}_owner", "owner", "created_at"),
    )
