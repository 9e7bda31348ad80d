"""Responses, conversations and event logs, in SQLite or PostgreSQL.

`responses`, `runs` and `conversations` hold plain functions of a connection. `Database` runs each as one transaction.
"""
