"""From a URL to libpq's parameters.

libpq's own reader will not do, since Baton takes more: server settings in the query, `+` for a space, and `HOST:PORT`
wherever a host goes. Where the two differ, a URL must go on naming the database that holds its data.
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
"""Every parameter that libpq has, and the variable that stands in for it."""
_LOCAL_HOSTS = "/run/postgresql,/var/run/postgresql,/tmp,/private/tmp,localhost"
_CONNECT_TIMEOUT_S = 5
_KEPT_BY_POOLER = {"timezone", "datestyle", "standard_conforming_strings"}
"""PgBouncer keeps these for each client, but before 1.20 it refuses `options`. So they are set after the login."""
_ALIASES = {("ssl", "true"): "require", ("requiressl", "1"): "require", ("requiressl", "0"): "prefer"}
_SPELLINGS = {"sslmode": "-", "ssl_min_protocol_version": ".", "ssl_max_protocol_version": "."}
"""What an underscore stands for, as in `verify_full` and `TLSv1_3`."""
_BRACKETS = re.compile(r"\[(.+)](?::(.*))?")
_SOCKET_FILE = re.compile(r"(/.*)/\.s\.PGSQL\.(\d+)")


def read_url(url: str) -> tuple[dict[str, str], dict[str, str]]:
    """libpq's parameters, and the settings to make after the login. It reads files and the PG* variables."""
    try:
        found, settings = _given(url)
        service = _service(found.get("service") or os.environ.get("PGSERVICE"))
        # A service that is not in the user's file is left to libpq, where it must outrank variables and defaults.
        if service is not None:
            found = _completed(service | found)
    except ValueError:
        # Its text may quote a part of the password.
        raise SettingsError(
            "its URL is malformed. Check its hosts and ports, and percent-encode a password's @, /, & and %"
        ) from None
    later = {name: settings.pop(name) for name in list(settings) if name.lower() in _KEPT_BY_POOLER}
    if settings:
        flags = ("-c " + re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={value}") for name, value in settings.items())
        found["options"] = " ".join([found.get("options", ""), *flags]).strip()
    return found | _tls(found) | {"client_encoding": "UTF8"}, later


def _given(url: str) -> tuple[dict[str, str], dict[str, str]]:
    """What the URL itself says, to libpq and to the server."""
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
    """Read here, because psycopg looks hosts up before libpq would read the file."""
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
    """With the variables, and the defaults that are not libpq's."""
    found = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)} | given
    found.setdefault("connect_timeout", str(_CONNECT_TIMEOUT_S))
    with suppress(KeyError, OSError):  # A container's user may have no name.
        found["user"] = found.get("user") or getpass.getuser()
    if hosts := found.get("host") or ("" if "hostaddr" in found else _LOCAL_HOSTS):
        found |= _addresses(hosts, given.get("port", ""))
    if "password" not in found and found.get("host", "").startswith("/"):
        found |= _socket_password(found)
    if "PGSERVICE" not in os.environ:  # Or libpq would turn to that one.
        found.pop("service", None)
    return found


def _socket_password(found: dict[str, str]) -> dict[str, str]:
    """In the password file, `localhost` stands for every socket. libpq takes it only for one in its default folder."""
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
    """Whether others than its owner have access."""
    return bool(file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def _addresses(hosts: str, ports: str = "") -> dict[str, str]:
    """`ports` outranks a port beside a host, which outranks PGPORT."""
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
