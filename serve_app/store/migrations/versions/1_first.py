"""Format 1: responses, their turns, runs and events, and conversations."""

import secrets

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text, UniqueConstraint

revision = "1"
down_revision = None


def _part_of(name: str, whole: str) -> Column[str]:
    return Column(name, Text, ForeignKey(whole, ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    facts = op.create_table("facts", Column("name", Text, primary_key=True), Column("value", Text, nullable=False))
    op.bulk_insert(
        facts, [{"name": "oldest_reader", "value": "1"}, {"name": "sealing_key", "value": secrets.token_hex(32)}]
    )
    op.create_table(
        "conversations",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("metadata", LargeBinary, nullable=False),
        Column("length", Integer, nullable=False),
        Column("deleted", Boolean, nullable=False, index=True),
    )
    op.create_table(
        "conversation_items",
        _part_of("conversation_id", "conversations.id"),
        Column("position", Integer, primary_key=True),
        Column("id", Text, nullable=False),
        Column("item", LargeBinary, nullable=False),
        UniqueConstraint("conversation_id", "id", name="uq_conversation_items_id"),
    )
    op.create_table(
        "turns",
        Column("id", Text, primary_key=True),
        Column("parent_id", Text, ForeignKey("turns.id"), index=True),
        Column("conversation_id", Text, ForeignKey("conversations.id"), index=True),
        Column("conversation_length", Integer),
        Column("input", LargeBinary, nullable=False),
        Column("output", LargeBinary),
    )
    op.create_table(
        "responses",
        Column("id", Text, ForeignKey("turns.id"), primary_key=True),
        Column("owner", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("background", Boolean, nullable=False),
        Column("expires_at", Double, index=True),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "event_batches",
        _part_of("response_id", "responses.id"),
        Column("last_sequence", Integer, primary_key=True),
        Column("frames", LargeBinary, nullable=False),
    )
    op.create_table(
        "runs",
        _part_of("response_id", "responses.id"),
        Column("token", Text, nullable=False, index=True),
        Column("model", Text),
        Column("lease_until", Double, nullable=False),
        Column("takeovers", Integer, nullable=False),
    )
    op.create_table(
        "run_steps",
        _part_of("response_id", "runs.response_id"),
        Column("position", Integer, primary_key=True),
        Column("steps", LargeBinary, nullable=False),
    )
