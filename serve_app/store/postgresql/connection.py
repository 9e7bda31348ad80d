"""Opening one connection.

psycopg's own `connect` loses the SQLSTATE of a failed login, without which a wrong password cannot be told from a full
server in every language. So this module drives libpq's login itself, over the addresses that psycopg finds.
"""

import asyncio
import ctypes
import ctypes.util
import inspect
import re
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import anyio
import psycopg
from psycopg import conninfo, pq
from psycopg.pq.abc import PGconn

from deployments.contracts.errors import SettingsError
from serve_app.store.postgresql.parameters import is_exposed, read_url
from serve_app.store.postgresql.refusals import is_final_login

# psycopg has no binding for this function. Its extension module leads to the libpq that it is linked with.
_library = ctypes.util.find_library("pq") if pq.__impl__ == "python" else inspect.getfile(pq.PGconn)
_set_verbosity = ctypes.CDLL(_library).PQsetErrorVerbosity
_set_verbosity.argtypes = [ctypes.c_void_p, ctypes.c_int]
_DEFAULT, _VERBOSE = 1, 2


async def connect(url: str) -> psycopg.AsyncConnection[Any]:
    """A `SettingsError` if it never can, a `ConnectionError` if it may later."""
    parameters, settings = await asyncio.to_thread(read_url, url)
    if key := await asyncio.to_thread(_private_copy, parameters.get("sslkey")):
        parameters["sslkey"] = f"/dev/fd/{key.fileno()}"
    try:
        connection: psycopg.AsyncConnection[Any] = psycopg.AsyncConnection(await _first_login(parameters))
    except BaseException:
        if key:
            key.close()
        raise
    if key:
        weakref.finalize(connection, key.close)  # A cancellation logs in again.
    try:
        connection.prepare_threshold = None  # Behind a pooler, the next statement may reach another session.
        await connection.set_autocommit(True)  # `Database` begins transactions itself.
        for setting in settings.items():
            await connection.execute("SELECT set_config(%s, %s, false)", setting)
    except BaseException:
        await connection.close()
        raise
    return connection


def _private_copy(key_file: str | None) -> IO[bytes] | None:
    """libpq refuses a key that others can read, which is how Kubernetes mounts a secret. The copy has no name."""
    with suppress(OSError):  # libpq says what is wrong with it.
        if key_file and is_exposed(Path(key_file)):
            content = Path(key_file).read_bytes()
            copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            copy.write(content)
            copy.seek(0)
            return copy
    return None


async def _first_login(parameters: dict[str, str]) -> PGconn:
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
    """One address that refuses the login for good outweighs others that are down."""
    refusals = list(filter(is_final_login, messages))
    # Without libpq's guesses at the cause, and the place in the server's source.
    lines = [line for text in refusals or messages for line in text.splitlines() if not re.match(r"\t|LOCATION:", line)]
    reason = "; ".join(dict.fromkeys(" ".join(line.split()).rstrip(".") for line in lines))
    return SettingsError(reason) if refusals else ConnectionError(reason)
