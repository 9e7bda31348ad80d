"""Opens a connection to PostgreSQL.

psycopg's own `connect` loses the SQLSTATE of a failed login. Without that code, only the message tells a wrong password
from a full server, and the server may write it in any language. So this module drives libpq's login itself, over the
addresses that psycopg resolves.
"""

import asyncio
import ctypes
import ctypes.util
import inspect
import os
import re
import socket
import tempfile
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

import anyio
import psycopg
from psycopg import conninfo, pq
from psycopg.pq.abc import PGconn

from deployments.contracts.errors import SettingsError
from serve_app.store.postgresql.parameters import is_exposed, read_url
from serve_app.store.postgresql.refusals import is_final_login

# psycopg has no binding for this function. Loading its extension module finds the libpq that it is linked with.
_library = ctypes.util.find_library("pq") if pq.__impl__ == "python" else inspect.getfile(pq.PGconn)
_set_verbosity = ctypes.CDLL(_library).PQsetErrorVerbosity
_set_verbosity.argtypes = [ctypes.c_void_p, ctypes.c_int]
_DEFAULT, _VERBOSE = 1, 2


def connect(url: str) -> psycopg.Connection[Any]:
    """Connect, or raise a `SettingsError` if retrying cannot help and a `ConnectionError` if it may.

    This call blocks, and needs a thread in which no event loop runs.
    """
    parameters, settings = read_url(url)
    if key := _private_copy(parameters.get("sslkey")):
        parameters["sslkey"] = f"/dev/fd/{key.fileno()}"
    try:
        with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` would wait for a name lookup that hangs.
            connection: psycopg.Connection[Any] = psycopg.Connection(loop.run_until_complete(_first_login(parameters)))
    except BaseException:
        if key:
            key.close()
        raise
    if key:
        weakref.finalize(connection, key.close)  # Cancelling a query opens a connection, which needs the key.
    try:
        connection.prepare_threshold = None  # Behind a pooler, the next statement may reach another session.
        connection.autocommit = True  # `Link` begins transactions itself.
        for setting in settings.items():
            connection.execute("SELECT set_config(%s, %s, false)", setting)
    except BaseException:
        connection.close()
        raise
    return connection


def break_off(connection: psycopg.Connection[Any]) -> None:
    """Make the statement that another thread waits for fail, even if the server is frozen. This call blocks."""
    with suppress(psycopg.Error):
        connection.cancel_safe(timeout=1)
    with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.shutdown(socket.SHUT_RDWR)


def _private_copy(key_file: str | None) -> IO[bytes] | None:
    """Copy a TLS key that others can read to an unnamed private file, or return None if no copy is needed.

    libpq refuses such a key, but that is how Kubernetes mounts a secret.
    """
    with suppress(OSError):  # libpq will report an unreadable file.
        if key_file and is_exposed(Path(key_file)):
            content = Path(key_file).read_bytes()
            copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            copy.write(content)
            copy.seek(0)
            return copy
    return None


async def _first_login(parameters: dict[str, str]) -> PGconn:
    """Try each of the server's addresses in turn, and return the first connection that logs in."""
    try:
        timeout = conninfo.timeout_from_conninfo({**parameters})
        async with asyncio.timeout(timeout):
            attempts = [
                conninfo.make_conninfo("", **each) for each in await conninfo.conninfo_attempts_async(parameters)
            ]
    except psycopg.ProgrammingError as error:
        raise SettingsError(str(error).strip()) from None
    except psycopg.OperationalError as error:
        raise _failure([str(error)]) from None
    failures = []
    for attempt in attempts:
        login = pq.PGconn.connect_start(attempt.encode())
        try:
            async with asyncio.timeout(timeout):
                await _complete(login)
            if login.status == pq.ConnStatus.OK:
                return login
            failures.append(login.error_message.decode(errors="replace"))
        except TimeoutError:
            failures.append(f"{login.host.decode()} does not answer within {timeout} s")
        finally:
            if login.status != pq.ConnStatus.OK:
                login.finish()
    raise _failure(failures)


async def _complete(login: PGconn) -> None:
    """Drive libpq's login to its end. Verbose errors are on meanwhile, because they include the SQLSTATE."""
    _set_verbosity(login.pgconn_ptr, _VERBOSE)
    waits = {pq.PollingStatus.READING: anyio.wait_readable, pq.PollingStatus.WRITING: anyio.wait_writable}
    step = pq.PollingStatus.FAILED if login.status == pq.ConnStatus.BAD else pq.PollingStatus.WRITING
    while step in waits:
        await waits[step](login.socket)
        step = pq.PollingStatus(login.connect_poll())
    _set_verbosity(login.pgconn_ptr, _DEFAULT)
    if step == pq.PollingStatus.OK:
        login.nonblocking = 1


def _failure(messages: list[str]) -> Exception:
    """The error for a failed login. A permanent refusal from one address outweighs other addresses that are down."""
    refusals = list(filter(is_final_login, messages))
    # Leave out libpq's guesses at the cause, and the location in the server's source code.
    lines = [line for text in refusals or messages for line in text.splitlines() if not re.match(r"\t|LOCATION:", line)]
    reason = "; ".join(dict.fromkeys(" ".join(line.split()).rstrip(".") for line in lines))
    return SettingsError(reason) if refusals else ConnectionError(reason)
