"""Runs one response's code in a sandboxed interpreter, which keeps its variables between calls."""

import asyncio
import json
import secrets
from contextlib import suppress

import psutil

from serve_app.tools.bundled.python.sandbox import Sandbox
from serve_app.tools.text import with_gap

_GRACE_S = 2
_WATCH_S = 0.25
_LOST = "The interpreter was stopped, and its variables and files are lost."


class _Output:
    """Collects output of any length, and keeps only its beginning and its end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self._missing = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self._missing += excess

    def text(self) -> str:
        if not self._missing:
            return self._kept.decode(errors="replace")
        head, tail = (
            part.decode(errors="ignore") for part in (self._kept[: self._limit // 2], self._kept[self._limit // 2 :])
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
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._process: asyncio.subprocess.Process | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._kill_reason = ""
        self._lock = asyncio.Lock()

    @property
    def is_empty(self) -> bool:
        return self._process is None

    async def run(self, code: str) -> tuple[str, bool]:
        """Run the code. Returns its output, and whether the interpreter had to be stopped."""
        output, limits = _Output(self._sandbox.limits.output_bytes), self._sandbox.limits
        async with self._lock:
            has_ended = False
            try:
                async with asyncio.timeout(limits.timeout_s + _GRACE_S):
                    has_ended = await self._exchange(code, output)
            except TimeoutError:
                self._kill_reason = f"The code ran for more than {limits.timeout_s:g} s. "
            finally:
                if not has_ended:  # This also covers a call that was cancelled.
                    self.close()
            reason, self._kill_reason = self._kill_reason, ""
            return (output.text(), False) if has_ended else (f"{output.text()}\n{reason}{_LOST}".lstrip(), True)

    def close(self) -> None:
        """Kill bubblewrap, which ends every process in the sandbox."""
        process, self._process = self._process, None
        if process and process.stdin and self._watcher:
            self._watcher.cancel()
            process.stdin.close()
            with suppress(ProcessLookupError):
                process.kill()

    async def _exchange(self, code: str, output: _Output) -> bool:
        if self._process is None:
            self._process = await self._sandbox.start()
            self._watcher = asyncio.create_task(self._watch(self._process))
        commands, answers, sentinel = self._process.stdin, self._process.stdout, secrets.token_hex(16)
        assert commands is not None
        assert answers is not None
        commands.write(json.dumps([code, self._sandbox.limits.timeout_s, sentinel]).encode() + b"\n")
        rest = b""
        try:
            while data := await answers.read(2**16):
                rest, found, _ = (rest + data).partition(sentinel.encode())
                if found:
                    return True
                output.add(rest[: -len(sentinel)])
                rest = rest[-len(sentinel) :]
            return False
        finally:
            output.add(rest)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """Kill the sandbox if its processes together exceed the memory limit. Linux limits only each one by itself."""
        limit = self._sandbox.limits.memory_mib
        while process.returncode is None:
            await asyncio.sleep(_WATCH_S if self._lock.locked() else 8 * _WATCH_S)
            if await asyncio.to_thread(_memory, process.pid) > limit * 2**20 and process.returncode is None:
                self._kill_reason = f"The code used more than {limit} MiB of memory. "
                process.kill()
