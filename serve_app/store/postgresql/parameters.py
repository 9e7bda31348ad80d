"""Translates the store's URL into libpq's connection parameters.

libpq's own URL parser is not enough, because Baton accepts more: server settings in the query, `+` for a space, and
`HOST:PORT` wherever a host goes. Where the two parsers differ, keep Baton's reading, so that an existing URL still
leads to the database that holds its data.
"""

import configparser
import getpass
import logging
import os
import re
import ssl
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from psycopg import pq

from deployments.contracts.errors import SettingsError
from serve_app.settings.store import split_credentials

logger = logging.getLogger("ray.serve")

_VARIABLES = {option.keyword.decode(): (option.envvar or b"").decode() for option in pq.Conninfo.parse(b"")}
"""Every libpq parameter, with the environment variable that supplies its default."""
_LOCAL_HOSTS = "/run/postgresql,/var/run/postgresql,/tmp,/private/tmp,localhost"
_CONNECT_TIMEOUT_S = 5
_KEPT_BY_POOLER = {"timezone", "datestyle", "standard_conforming_strings"}
"""Settings that PgBouncer tracks for each client. They are set after the login, as before 1.20 it refuses `options`."""
_ALIASES = {("ssl", "true"): "require", ("requiressl", "1"): "require", ("requiressl", "0"): "prefer"}
_SPELLINGS = {"sslmode": "-", "ssl_min_protocol_version": ".", "ssl_max_protocol_version": "."}
"""The character that an underscore stands for in each parameter's value, as in `verify_full` and `TLSv1_3`."""
_BRACKETS = re.compile(r"\[(.+)](?::(.*))?")
_SOCKET_FILE = re.compile(r"(/.*)/\.s\.PGSQL\.(\d+)")


def read_url(url: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return libpq's parameters, and the server settings to apply after the login. Reads files and `PG*` variables."""
    try:
        found, settings = _given(url)
        service = _service(found.get("service") or os.environ.get("PGSERVICE"))
        # A service that is not in the user's file is left for libpq to find. Variables and defaults are then not filled
        # in, because they would override the service's values.
        if service is not None:
            found = _completed(service | found)
    except ValueError:
        # The original error is hidden, because it may quote a part of the password.
        raise SettingsError(
            "its URL is malformed. Check its hosts and ports, and percent-encode a password's @, /, & and %"
        ) from None
    later = {name: settings.pop(name) for name in list(settings) if name.lower() in _KEPT_BY_POOLER}
    if settings:
        flags = ("-c " + re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={value}") for name, value in settings.items())
        found["options"] = " ".join([found.get("options", ""), *flags]).strip()
    return found | _tls(found) | {"client_encoding": "UTF8"}, later


def _given(url: str) -> tuple[dict[str, str], dict[str, str]]:
    """The libpq parameters and the server settings that the URL itself holds."""
    credentials, rest = split_credentials(url)
    parts = urlsplit(f"//{rest}")
    if "@" in parts.netloc or "\0" in unquote(url):
        raise ValueError
    query = _with_dbname(dict(parse_qsl(parts.query.removesuffix("&"), strict_parsing=True)))
    for (name, value), mode in _ALIASES.items():
        if query.get(name) == value:
            del query[name]
            query.setdefault("sslmode", mode)
    user, _, password = credentials.partition(":")
    place = {name: unquote(value) for name, value in {"user": user, "password": password}.items() if value}
    if parts.path:
        place["dbname"] = unquote(parts.path[1:])
    if parts.netloc:
        place |= {name: unquote(value) for name, value in _addresses(parts.netloc).items() if value}
    for name in place.keys() & query.keys():
        if place[name] != query[name]:
            _warn_of_repeat(name)
    settings = {name: query.pop(name) for name in list(query) if name not in _VARIABLES}
    return query | place, settings


@cache
def _warn_of_repeat(name: str) -> None:
    logger.warning(
        "`%s` in the query of the store's URL has no effect, since the part before the `?` decides it.", name
    )


def _service(name: str | None) -> dict[str, str] | None:
    """A service's parameters from the user's service file, or None if it is not there.

    The file is read here because psycopg resolves host names before libpq would read it.
    """
    if not name:
        return {}
    services = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error):
        services.read(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"))  # noqa: PTH111
    return _with_dbname(dict(services[name])) if name in services else None


def _with_dbname(given: dict[str, str]) -> dict[str, str]:
    if "database" in given:
        given.setdefault("dbname", given.pop("database"))
    return given


def _completed(given: dict[str, str]) -> dict[str, str]:
    """Fill in missing parameters from the `PG*` variables, and from Baton's defaults where they differ from libpq's."""
    found = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)} | given
    found.setdefault("connect_timeout", str(_CONNECT_TIMEOUT_S))
    with suppress(KeyError, OSError):  # A container's user may have no name.
        found["user"] = found.get("user") or getpass.getuser()
    if hosts := found.get("host") or ("" if "hostaddr" in found else _LOCAL_HOSTS):
        found |= _addresses(hosts, given.get("port", ""))
    if "password" not in found and found.get("host", "").startswith("/"):
        found |= _socket_password(found)
    if "PGSERVICE" not in os.environ:  # Otherwise libpq would fall back to that service.
        found.pop("service", None)
    return found


def _socket_password(found: dict[str, str]) -> dict[str, str]:
    """Look up the password for a Unix socket in the password file.

    In Baton, `localhost` in that file matches every socket. libpq matches it only to a socket in its default folder.
    """
    file = Path(found.get("passfile") or os.path.expanduser("~/.pgpass"))  # noqa: PTH111
    user = found.get("user")
    wanted = ("localhost", found["port"].partition(",")[0], found.get("dbname") or user, user)
    with suppress(OSError):
        for line in [] if is_exposed(file) else file.read_text(errors="replace").splitlines():
            fields = [re.sub(r"\\(.)", r"\1", field) for field in re.findall(r"((?:\\.|[^:])*):", f"{line}:")]
            if len(fields) > 4 and all(field in ("*", value) for field, value in zip(fields, wanted, strict=False)):
                return {"password": fields[4]}
    return {}


def is_exposed(file: Path) -> bool:
    """Whether anyone but the file's owner has access to it."""
    return bool(file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def _addresses(hosts: str, ports: str = "") -> dict[str, str]:
    """Split a list of hosts into `host` and `port`. `ports` wins over a `HOST:PORT`, which wins over PGPORT."""
    entries = [_address(entry) for entry in hosts.split(",")]
    fallbacks = (ports or os.environ.get("PGPORT") or "5432").split(",")
    if len(fallbacks) == 1:
        fallbacks *= len(entries)
    names, chosen = [], []
    for (name, own), fallback in zip(entries, fallbacks, strict=True):
        if socket := _SOCKET_FILE.fullmatch(name):
            name, fallback = socket.groups()
        names.append(name)
        chosen.append(str(int(unquote(own if own and not ports else fallback or "5432"))))
    return {"host": ",".join(names), "port": ",".join(chosen)}


def _address(entry: str) -> tuple[str, str]:
    if entry.startswith("/") or (entry.count(":") > 1 and not entry.startswith("[")):
        return entry, ""
    if match := _BRACKETS.fullmatch(entry):
        return match[1], match[2] or ""
    name, _, port = entry.partition(":")
    return name, port


def _tls(found: dict[str, str]) -> dict[str, str]:
    changes = {name: found[name].replace("_", mark) for name, mark in _SPELLINGS.items() if name in found}
    if "sslcert" in found and "sslkey" not in found:
        usual = Path(os.path.expanduser("~/.postgresql/postgresql.key"))  # noqa: PTH111
        changes["sslkey"] = str(usual) if usual.exists() else found["sslcert"]
    # The OpenSSL in psycopg's wheel does not know where the system keeps its certificates.
    wants_system = found.get("sslrootcert") == "system" and changes.get("sslmode", "verify-full") == "verify-full"
    if wants_system and (authorities := ssl.get_default_verify_paths().cafile):
        changes |= {"sslrootcert": authorities, "sslmode": "verify-full"}
    return changes
