"""Connecting to PostgreSQL. Only `refusals` may be imported where the store is SQLite, since the rest loads libpq."""
