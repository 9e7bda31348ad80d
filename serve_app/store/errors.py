"""The store's errors, and which of them a database's own error is."""

import sqlite3

from sqlalchemy.exc import SQLAlchemyError

from deployments.contracts.errors import BatonError, SettingsError, Unavailable

_SQLITE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_SQLITE_UNWRITABLE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_SQLITE_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_PROTOCOL)
_POSTGRESQL_FULL, _POSTGRESQL_READ_ONLY = "53100", "25006"
_POSTGRESQL_OUTAGES = ("08", "25P03", "28", "53", "55P03", "57", "58")
"""The SQLSTATEs of a lost connection, a refused login, a lack of resources, a shutdown and a failing disk."""


class StoreError(BatonError):
    """The database did not do a job."""


class StoreDown(StoreError, Unavailable):
    def __init__(self) -> None:
        super().__init__("The response store is unavailable. Requests with `store: false` do not need it.")


class StoreFull(StoreError, Unavailable):
    def __init__(self) -> None:
        super().__init__("The response store's disk is full. Delete stored responses, or send `store: false`.")


class StoreFailed(StoreError):
    """The database is up and has refused this job, so trying again is of no use."""

    def __init__(self) -> None:
        super().__init__("The response store failed on this request. The server's log has the cause.")


def is_from_database(error: BaseException) -> bool:
    """In a running replica a `SettingsError` counts too, for example after a password change."""
    is_from_psycopg = type(error).__module__.startswith("psycopg")  # It is imported only if it is used.
    return is_from_psycopg or isinstance(error, SQLAlchemyError | sqlite3.Error | OSError | SettingsError)


def is_full(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) in _SQLITE_FULL or getattr(error, "sqlstate", "") == _POSTGRESQL_FULL


def is_unwritable(error: BaseException) -> bool:
    """A connection stays read-only when its disk is not any more, or when another server has become the primary."""
    code, state = getattr(error, "sqlite_errorcode", 0) & 0xFF, getattr(error, "sqlstate", "")
    return code in _SQLITE_UNWRITABLE or state == _POSTGRESQL_READ_ONLY


def as_store_error(error: BaseException) -> StoreError:
    """Takes the driver's own error."""
    if is_full(error):
        return StoreFull()
    if isinstance(error, sqlite3.Error):
        is_outage = getattr(error, "sqlite_errorcode", 0) & 0xFF in _SQLITE_BUSY
    elif state := getattr(error, "sqlstate", None):
        is_outage = state.startswith(_POSTGRESQL_OUTAGES)
    else:
        is_lost = type(error).__name__ in ("OperationalError", "InterfaceError", "PendingRollbackError")
        is_outage = is_lost or isinstance(error, OSError | SettingsError)
    return StoreDown() if is_outage or is_unwritable(error) else StoreFailed()
