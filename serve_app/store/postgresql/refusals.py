"""Tells permanent database errors, such as a wrong password, from an outage that is worth waiting out."""

import re

_FINAL_CLASSES = ("22", "28", "3D", "3F", "42")
"""The SQLSTATE classes for invalid settings, credentials, names and rights. They are the same in any language."""
_POOLER_STATE = "08P01"
_POOLER = re.compile(
    "authentication failed|login rejected|no such (database|user)|does not exist|SSL required|unsupported startup"
)
"""PgBouncer gives all its errors one SQLSTATE, so they are matched by text. Its own messages are always in English."""
_LIBPQ = re.compile(
    "invalid (.* value|port number)|could not match|no password supplied|channel binding|authentication method req"
    '|does not support SSL|certificate|private key|GSSAPI encryption required|weak sslmode|service (file )?"'
)
"""Errors that libpq itself finds have no SQLSTATE. The libpq in psycopg's wheel writes them only in English."""
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")
_FROM_SERVER = re.compile(r":  ([0-9A-Z]{5}): (.*)")


def is_final(state: str | None, message: str) -> bool:
    return bool(_POOLER.search(message)) if state == _POOLER_STATE else (state or "").startswith(_FINAL_CLASSES)


def is_final_login(verbose_message: str) -> bool:
    """Whether the login at one address failed permanently.

    The server may have answered twice, with and without TLS. Either way in would do, so both answers must be permanent.
    """
    if answers := _FROM_SERVER.findall(verbose_message):
        return all(is_final(state, message) for state, message in answers)
    return bool(_LIBPQ.search(_QUOTED.sub('""', verbose_message)))
