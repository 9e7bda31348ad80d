"""One response's interpreter."""

import asyncio
import json
import secrets
from contextlib import suppress

import psutil

from serve_app.tools.bundled.python.jail import Jail
from serve_app.tools.text import with_gap

_GRACE_S = 2
_WATCH_S = 0.25
_LOST = "The interpreter was stopped, and its variables and files are lost."


class _Output:
    """The beginning and the end of any amount."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept = bytearray()
        self._missing = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._most) > 0:
            del self._kept[self._most // 2 : self._most // 2 + excess]
            self._missing += excess

    def text(self) -> str:
        if not self._missing:
            return self._kept.decode(errors="replace")
        head, tail = (
            part.decode(errors="ignore") for part in (self._kept[: self._most // 2], self._kept[self._most // 2 :])
        )
        return with_gap(head, self._missing, tail, "bytes")


def _memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                used = process.memory_info()
                total += used.rss - used.shared
    return total


class Notebook:
    def __init__(self, jail: Jail) -> None:
        self._jail = jail
        self._process: asyncio.subprocess.Process | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._why = ""
        self._turn = asyncio.Lock()

    @property
    def is_empty(self) -> bool:
        return self._process is None

    async def run(self, code: str) -> tuple[str, bool]:
        """The output, and whether the interpreter was lost."""
        output, caps = _Output(self._jail.caps.output_bytes), self._jail.caps
        async with self._turn:
            has_ended = False
            try:
                async with asyncio.timeout(caps.timeout_s + _GRACE_S):
                    has_ended = await self._exchange(code, output)
            except TimeoutError:
                self._why = f"The code ran for more than {caps.timeout_s:g} s. "
            finally:
                if not has_ended:  # Also if the call was cancelled.
                    self.close()
            why, self._why = self._why, ""
            return (output.text(), False) if has_ended else (f"{output.text()}\n{why}{_LOST}".lstrip(), True)

    def close(self) -> None:
        """Every process inside dies with bubblewrap."""
        process, self._process = self._process, None
        if process and process.stdin and self._watcher:
            self._watcher.cancel()
            process.stdin.close()
            with suppress(ProcessLookupError):
                process.kill()

    async def _exchange(self, code: str, output: _Output) -> bool:
        if self._process is None:
            self._process = await self._jail.start()
            self._watcher = asyncio.create_task(self._watch(self._process))
        orders, answers, mark = self._process.stdin, self._process.stdout, secrets.token_hex(16)
        assert orders is not None
        assert answers is not None
        orders.write(json.dumps([code, self._jail.caps.timeout_s, mark]).encode() + b"\n")
        rest = b""
        try:
            while data := await answers.read(2**16):
                rest, found, _ = (rest + data).partition(mark.encode())
                if found:
                    return True
                output.add(rest[: -len(mark)])
                rest = rest[-len(mark) :]
            return False
        finally:
            output.add(rest)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """The kernel's limit holds for each process, and this one for their sum."""
        most = self._jail.caps.memory_mib
        while process.returncode is None:
            await asyncio.sleep(_WATCH_S if self._turn.locked() else 8 * _WATCH_S)
            if await asyncio.to_thread(_memory, process.pid) > most * 2**20 and process.returncode is None:
                self._why = f"The code used more than {most} MiB of memory. "
                process.kill()
