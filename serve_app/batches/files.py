"""Reading and writing a stored file, a chunk at a time."""

from collections.abc import AsyncIterator
from itertools import count

from serve_app.store import uploads
from serve_app.store.database import Database
from serve_app.store.records import new_id


async def chunks_of(database: Database, file_id: str) -> AsyncIterator[bytes]:
    for position in count():
        if (chunk := await database.read(uploads.chunk, file_id, position)) is None:
            return
        yield chunk


class FileWriter:
    """The file stays hidden until `uploads.finish`. One that never gets that far expires within an hour."""

    def __init__(self, database: Database, owner: str, purpose: str) -> None:
        self.id = new_id("file").replace("_", "-")
        self.size = 0
        self._database = database
        self._owner = owner
        self._purpose = purpose
        self._pending = bytearray()
        self._position = 0

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._pending += data
        while len(self._pending) >= uploads.CHUNK_BYTES:
            await self._save()

    async def flush(self) -> None:
        if self._pending or not self._position:
            await self._save()

    async def _save(self) -> None:
        if not self._position:
            await self._database.write(uploads.begin, self.id, self._owner, self._purpose)
        await self._database.write(
            uploads.add_chunk, self.id, self._position, bytes(self._pending[: uploads.CHUNK_BYTES])
        )
        del self._pending[: uploads.CHUNK_BYTES]
        self._position += 1
