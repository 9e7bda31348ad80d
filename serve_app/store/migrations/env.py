"""Alembic runs this file. `migrate.py` gives it a connection that already holds the lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="format_version")
context.run_migrations()
