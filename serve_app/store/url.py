"""The `store` setting. This module imports no database library."""

from pathlib import Path

import platformdirs

_SQLITE = "sqlite:///"


def normal_url(url: str) -> str:
    """The URL without a driver's name and with an absolute path, or a `ValueError` that quotes no password."""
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


def sqlite_file(url: str) -> Path | None:
    return Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None


def shown(url: str) -> str:
    """For messages: without the credentials, which may also be in the query."""
    if sqlite_file(url):
        return url
    place, _, query = url.removeprefix("postgresql://").partition("?")
    # With an `@` after the `?`, either could be a part of the password.
    return f"postgresql://{'…' if '@' in query else place.rpartition('@')[2]}"
