"""One batch on the replica that holds its lease: reading its file, answering its lines, and writing its results."""

import asyncio
import codecs
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from serve_app.batches import lines
from serve_app.batches.files import FileWriter, chunks_of
from serve_app.store import batches, uploads
from serve_app.store.batches import Answer, Batch, Claim, Line
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.telemetry import by_key

AnswerLine = Callable[[Claim, str, Line], Awaitable[Answer]]
"""Takes the batch, its endpoint and a line."""

LEASE_S = 10.0
SAVE_S = 0.5
_ANSWERS_AT_ONCE = 500
_PAUSE_S = 0.002
"""Between two lines, so that a batch's first few hundred do not reach the stages as one burst."""
_MAX_OPEN_BYTES = 64 * 2**20
_UNANSWERED = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this line was answered."),
    "expired": ("batch_expired", "The batch expired before this line was answered."),
}


class BatchRun:
    def __init__(
        self, database: Database, claim: Claim, answer: AnswerLine, concurrency: Callable[[], int], keep_s: float
    ) -> None:
        self.claim = claim
        self._database = database
        self._answer = answer
        self._concurrency = concurrency
        self._keep_s = keep_s
        self._answers: list[Answer] = []
        """Those that the store does not have yet."""
        self._must_stop = asyncio.Event()

    async def run(self) -> None:
        """Raises `batches.Lost` or a `StoreError`. Whoever claims the batch next goes on from what was stored."""
        await _first(self._work(), self._keep_lease())

    async def release(self) -> None:
        with suppress(batches.Lost, StoreError):
            await self._save()
            await self._database.write(batches.renew, self.claim, 0)

    async def _work(self) -> None:
        batch = await self._renewed()
        if not batch["in_progress_at"] and (problem := await self._read_file(batch)):
            errors = {
                "object": "list",
                "data": [{"code": problem[0], "message": problem[1], "param": None, "line": None}],
            }
            fields = {"status": "failed", "failed_at": int(time.time()), "errors": errors}
            await self._database.write(batches.end, self.claim, fields, [], self._keep_s)
            return
        if not self._must_stop.is_set():
            await _first(self._answer_all(batch["endpoint"]), self._must_stop.wait())
        await self._save()
        await self._finish(await self._renewed())

    async def _renewed(self) -> Batch:
        batch = await self._database.write(batches.renew, self.claim, LEASE_S)
        if batch["cancelling_at"] or time.time() >= batch["expires_at"]:
            self._must_stop.set()
        return batch

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(SAVE_S)
            with suppress(StoreError):  # The answers wait in memory.
                await self._renewed()
                await self._save()

    async def _save(self) -> None:
        while some := self._answers[:_ANSWERS_AT_ONCE]:
            for charge in await self._database.write(batches.answer, self.claim, LEASE_S, some):
                by_key.count_tokens(charge.key, charge.model, charge.usage)
            saved = {each.number for each in some}
            self._answers = [each for each in self._answers if each.number not in saved]

    async def _read_file(self, batch: Batch) -> tuple[str, str] | None:
        """Copies the lines into the store. Returns a code and a message if the whole file is of no use."""
        reader, size, file_id = lines.LineReader(batch["endpoint"]), 0, batch["input_file_id"]
        file = await self._database.read(uploads.get, self.claim.owner, file_id)

        async def add(chunk: bytes | None) -> None:
            if read := await asyncio.to_thread(reader.feed, chunk):
                await self._database.write(batches.add_lines, self.claim, LEASE_S, read)

        async for chunk in chunks_of(self._database, file_id):
            if not size and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return "invalid_encoding", "The input file is in UTF-16. Save it as UTF-8."
            size += len(chunk)
            await add(chunk)
        await add(None)
        if not file or size != file["bytes"]:
            return "file_not_found", "The input file was deleted before it had been read."
        if not 0 < reader.total <= lines.MAX_LINES:
            return (
                "too_many_lines" if reader.total else "empty_file",
                f"A batch must have 1 to {lines.MAX_LINES:,} lines.",
            )
        counts = {"total": reader.total, "completed": 0, "failed": reader.failed}
        fields = {"status": "in_progress", "in_progress_at": int(time.time()), "request_counts": counts}
        await self._database.write(batches.update, self.claim, LEASE_S, fields)
        return None

    async def _answer_all(self, endpoint: str) -> None:
        sizes: dict[int, int] = {}
        has_room, last = asyncio.Event(), None

        async def answer(line: Line) -> None:
            result = await self._answer(self.claim, endpoint, line)
            self._answers.append(result)
            del sizes[line.number]
            has_room.set()

        def is_full() -> bool:
            is_backed_up = len(self._answers) > 4 * _ANSWERS_AT_ONCE
            return is_backed_up or len(sizes) >= self._concurrency() or sum(sizes.values()) > _MAX_OPEN_BYTES

        try:
            async with asyncio.TaskGroup() as group:
                while page := await self._database.read(batches.unanswered, self.claim.id, last):
                    for last in page:
                        while is_full():
                            has_room.clear()
                            with suppress(TimeoutError):
                                async with asyncio.timeout(SAVE_S):
                                    await has_room.wait()
                        sizes[last.number] = len(last.data)
                        group.create_task(answer(last))
                        await asyncio.sleep(_PAUSE_S)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _finish(self, batch: Batch) -> None:
        counts = batch["request_counts"]
        is_whole = counts["completed"] + counts["failed"] == counts["total"]
        status = "cancelled" if batch["cancelling_at"] else "completed" if is_whole else "expired"
        fields = {"status": "finalizing", "finalizing_at": batch["finalizing_at"] or int(time.time())}
        await self._database.write(batches.update, self.claim, LEASE_S, fields)
        files = {kind: FileWriter(self._database, self.claim.owner, "batch_output") for kind in ("output", "error")}
        number = 0
        while page := await self._database.read(batches.in_order, self.claim.id, number):
            for line in page:
                number, data = line.number, line.data
                if line.failed is None:
                    data = lines.result(number, lines.request_of(line)[0], None, _UNANSWERED[status])
                await files["output" if line.failed is False else "error"].write(data)
        files = {kind: file for kind, file in files.items() if file.size}
        for file in files.values():
            await file.flush()
        fields = {"status": status, f"{status}_at": int(time.time())} | {f"{k}_file_id": f.id for k, f in files.items()}
        fields["request_counts"] = counts | {"failed": counts["total"] - counts["completed"]}
        written = [(file.id, f"{self.claim.id}_{kind}.jsonl", file.size) for kind, file in files.items()]
        await self._database.write(batches.end, self.claim, fields, written, self._keep_s)


async def _first(*work: Coroutine[Any, Any, Any]) -> None:
    """Ends when one of them does, and with its error. The others have stopped by then."""
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
