"""Format 3: usage, recordings and chat completions. It adds empty tables and touches no other."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, LargeBinary, Text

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
    op.create_table(
        "completions",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double, nullable=False, index=True),
        *(Column(name, Text, nullable=False) for name in ("model", "metadata")),
        Column("body", LargeBinary, nullable=False),
        Index("ix_completions_owner", "owner", "created_at"),
    )
