"""Validates the URL in the `store` setting, and hides its password. This module imports no database library."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

import platformdirs

_SQLITE = "sqlite:///"


def normal_url(url: str) -> str:
    """Drop the driver's name from the URL and make a SQLite path absolute. A `ValueError` never quotes the password."""
    scheme, _, rest = url.strip().partition("://")
    scheme = scheme.partition("+")[0].lower()
    if scheme in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    if scheme != "sqlite" or not rest.startswith("/") or rest == "/":
        raise ValueError("it must be postgresql://HOST/DATABASE, sqlite:///FILE or off")
    if rest == "/:memory:":
        raise ValueError("replicas cannot share a database in memory. Name a file, or turn the store off")
    return f"{_SQLITE}{Path(rest[1:]).expanduser().absolute()}"


def default_url() -> str:
    return f"{_SQLITE}{platformdirs.user_data_path('baton') / 'store.db'}"


def spool_folder(url: str) -> Path:
    """Where this machine's replicas note the usage that the store at `url` does not have yet."""
    return platformdirs.user_data_path("baton") / "usage" / hashlib.sha256(shown(url).encode()).hexdigest()[:16]


def sqlite_file(url: str) -> Path | None:
    return Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None


def shown(url: str) -> str:
    """The URL as it may appear in a message: without its credentials, and without the query, which may hold some."""
    if sqlite_file(url):
        return url
    place, _, query = url.removeprefix("postgresql://").partition("?")
    # If an `@` follows the `?`, the text on either side of the `?` could be a part of the password.
    return f"postgresql://{'…' if '@' in query else place.rpartition('@')[2]}"


def split_credentials(url: str) -> tuple[str, str]:
    """Split a PostgreSQL URL into `USER:PASSWORD` and the rest. As in libpq, credentials may hold a `?` or a `#`."""
    rest = url.removeprefix("postgresql://")
    match = re.fullmatch(r"(?![^@]*\?[\w.]+=)([^/@]*)@(.*)", rest, re.DOTALL)
    return (match[1], match[2]) if match else ("", rest)


def censored(message: str, url: str) -> str:
    """Remove from an error message every word that could be a part of the URL's password.

    If a password is not percent-encoded, parts of it are read as a host, a name or a setting, which errors then quote.
    """
    if sqlite_file(url):
        return message
    credentials, rest = split_credentials(url)
    doubtful = rest.partition("password=")[2].partition("&")[2]
    # Some services put an `@` in the user's name. That one does not mark the end of a password.
    before = re.sub(r"(?<=[?&])user=[^&]*", "", rest).rpartition("@")[0]
    doubtful += " " + (before if credentials else before.partition(":")[2])
    words = set(re.findall(r"\w+", f"{doubtful} {unquote(doubtful)}".lower()))
    return re.sub(r"\w+", lambda word: "…" if word[0].lower() in words else word[0], message)
