"""Room on the disk that is kept beside a SQLite file, because even a deletion must first be written to its journal.

When the disk is full, the reserve is emptied. While it is empty, the database reuses its free pages but may not grow.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 16 * 2**20


def _beside(file: Path) -> Path:
    return file.with_name(f"{file.name}-reserve")


def spend(file: Path) -> bool:
    """Returns whether there is a reserve. Another replica may have spent it a moment ago."""
    with suppress(OSError):
        os.truncate(_beside(file), 0)
        return True
    return False


def may_grow(file: Path) -> bool:
    """Makes the reserve, or fills it again, once the disk has room for two."""
    size = None
    with suppress(OSError):
        size = _beside(file).stat().st_size
    with suppress(OSError):
        if not size and shutil.disk_usage(file.parent).free >= 2 * RESERVE_BYTES:
            size = _beside(file).write_bytes(os.urandom(RESERVE_BYTES))  # A file system may compress zeros away.
    return size != 0
