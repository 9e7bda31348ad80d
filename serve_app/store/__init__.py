"""Responses, conversations and event logs, in SQLite or PostgreSQL.

`responses`, `turns`, `runs`, `conversations` and `shared` hold plain functions of a connection. `Database` runs them in
its threads, and commits the writes in groups.
"""
