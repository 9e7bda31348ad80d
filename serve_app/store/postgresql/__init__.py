"""Connects to PostgreSQL. With a SQLite store, import only `refusals`, because the other modules load libpq."""
