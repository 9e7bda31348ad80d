"""A local file of the usage that a replica has not yet saved, from which another saves it if that replica is killed."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from serve_app.store.usage import UsageRow

_REWRITE_BYTES = 2**16


class Spool:
    """One row a line, and a later one replaces an earlier. Its lock shows that its writer lives. Nothing is synced."""

    def __init__(self, folder: Path, writer: str) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._path = folder / f"{writer}.jsonl"
        self._file = self._written([])

    def append(self, row: UsageRow) -> None:
        with suppress(OSError):  # The row is still saved from memory.
            self._size += os.write(self._file, _line(row))

    def shorten(self, unsaved: Iterable[UsageRow]) -> None:
        if self._size > _REWRITE_BYTES:
            with suppress(OSError):
                old, self._file = self._file, self._written(unsaved)
                os.close(old)

    def close(self, is_saved: bool) -> None:
        if is_saved:
            with suppress(OSError):
                self._path.unlink()
        os.close(self._file)

    def others(self) -> list[Path]:
        return [path for path in self._path.parent.glob("*.jsonl") if path != self._path]

    def _written(self, rows: Iterable[UsageRow]) -> int:
        """The file gets its name only once it is locked and whole."""
        file = os.open(new := self._path.with_suffix(".new"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.write(file, b"".join(map(_line, rows)))
            new.replace(self._path)
        except OSError:
            os.close(file)
            raise
        self._size = 0
        return file


def _line(row: UsageRow) -> bytes:
    """The line break comes first, so that a line which a full disk has cut spoils no other."""
    return b"\n" + msgspec.json.encode(row)


@contextmanager
def left_behind(path: Path) -> Iterator[list[UsageRow]]:
    """The rows of a file whose writer is gone, which is deleted if the block succeeds. Raises `OSError` if it lives."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError  # Its writer has just replaced it.
        rows = {}
        for line in file:
            with suppress(msgspec.DecodeError):
                row = msgspec.json.decode(line, type=UsageRow)
                rows[row.place] = row
        yield list(rows.values())
        path.unlink()
