"""Telling the errors that waiting does not cure from an outage."""

import re

_FINAL_CLASSES = ("22", "28", "3D", "3F", "42")
"""PostgreSQL's, in any language: the values of settings, credentials, names and rights."""
_POOLER_STATE = "08P01"
_POOLER = re.compile(
    "authentication failed|login rejected|no such (database|user)|does not exist|SSL required|unsupported startup"
)
"""PgBouncer gives all its errors one state, and its own are always in English."""
_LIBPQ = re.compile(
    "invalid (.* value|port number)|could not match|no password supplied|channel binding|authentication method req"
    '|does not support SSL|certificate|private key|GSSAPI encryption required|weak sslmode|service (file )?"'
)
"""What the client finds wrong has no state. The libpq in psycopg's wheel has no translations."""
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")
_FROM_SERVER = re.compile(r":  ([0-9A-Z]{5}): (.*)")


def is_final(state: str | None, message: str) -> bool:
    return bool(_POOLER.search(message)) if state == _POOLER_STATE else (state or "").startswith(_FINAL_CLASSES)


def is_final_login(verbose_message: str) -> bool:
    """Of one address. It may have answered twice, with and without TLS, and either way in would do."""
    if answers := _FROM_SERVER.findall(verbose_message):
        return all(is_final(state, message) for state, message in answers)
    return bool(_LIBPQ.search(_QUOTED.sub('""', verbose_message)))
