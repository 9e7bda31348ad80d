"""Format 2: texts that responses share. It adds empty tables and touches no other, so its time is always the same."""

from alembic import op
from sqlalchemy import Column, ForeignKey, LargeBinary, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table("texts", Column("id", Text, primary_key=True), Column("data", LargeBinary, nullable=False))
    op.create_table(
        "prefixes",
        Column("id", Text, primary_key=True),
        Column("parent_id", Text, ForeignKey("prefixes.id"), index=True),
        Column("text_id", Text, ForeignKey("texts.id"), nullable=False, index=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "uses",
        Column("turn_id", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("prefix_id", Text, ForeignKey("prefixes.id"), nullable=False, index=True),
        sqlite_with_rowid=False,
    )
