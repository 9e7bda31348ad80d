"""Tries a client's schema in a child process before the engine sees it.

On some schemas xgrammar runs for ever or takes all memory. A thread cannot be stopped, but a process can be killed.
The child's program is `probe_child.py`.
"""

import atexit
import hashlib
import json
import pickle
import queue
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deployments.runtime.memory import Cache

TIMEOUT_S = 20
_START_TIMEOUT_S = 120
_QUEUE_TIMEOUT_S = 60
_TIMED_OUT_FOR_S = 3600
"""Not for ever, since a machine that was busy may have been to blame."""
_MAX_CHILDREN = 4
_COSTLY = re.compile(r'"(?:pattern\w*|regex|grammar|(?:min|max)(?:Length|Items|Properties))"')
_COSTLY_SIZE = 20_000

GetVocabulary = Callable[[], list[bytes]]


class _Child:
    """A process that tries one grammar at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self._vocabulary: GetVocabulary | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._is_ready, self._vocabulary = False, None
            # The file is run by its path, because a new interpreter may not find the packages that a replica finds.
            command = [sys.executable, "-P", str(Path(__file__).with_name("probe_child.py")), str(2 * TIMEOUT_S)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def attempt(self, tag: str, vocabulary: GetVocabulary | None, source: str) -> str | None:
        self.start()
        # Compiling doubles the wait for a new schema, so it is tried only where it can be slow.
        compiles = vocabulary is not None and (len(source) > _COSTLY_SIZE or bool(_COSTLY.search(source)))
        tokens = None
        if vocabulary and compiles and vocabulary != self._vocabulary:
            self._vocabulary, tokens = vocabulary, vocabulary()
        fault: str | None = self.ask(("try", tag, compiles, tokens))
        return fault

    def ask(self, question: tuple[Any, ...]) -> Any:
        process = self.start()
        assert process.stdin is not None
        if not self._is_ready and not _read_line(process, _START_TIMEOUT_S):
            self.stop()
            raise RuntimeError("The process that tries grammars did not start.")
        self._is_ready = True
        pickle.dump(question, process.stdin)
        process.stdin.flush()
        if not (answer := _read_line(process, TIMEOUT_S)):
            self.stop()
            self.start()
            raise TimeoutError
        return json.loads(answer)


class GrammarProbe:
    """Owns the child processes, and remembers their verdicts. Any thread may call it."""

    def __init__(self) -> None:
        self.children = [_Child()]
        self._idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self._idle.put(self.children[0])
        self._faults: Cache[bytes, str | float] = Cache("probed_schemas")
        """The fault of each tag that was tried, which is empty if it has none, or the time when it timed out."""
        atexit.register(self.stop)

    def start(self) -> None:
        self.children[0].start()

    def share(self) -> None:
        """Call it from the event loop. A key uses one child at a time, so with more, it delays no other key."""
        if len(self.children) == 1 or (self._idle.empty() and len(self.children) < _MAX_CHILDREN):
            self.children.append(child := _Child())
            child.start()
            self._idle.put(child)

    def stop(self) -> None:
        for child in self.children:
            child.stop()

    def fault(self, tag: str, vocabulary: GetVocabulary | None, source: str | None = None) -> str | None:
        """Return why xgrammar refuses the structural tag, or None if it accepts it. This blocks.

        Without a `vocabulary` the tag is only parsed, never compiled. Raises `TimeoutError` if the child ran out of
        time or memory, and `BlockingIOError` if other threads kept all busy for too long. `source` is the client's
        schema, if the tag has patterns of Baton's own around it.
        """
        key = hashlib.sha256(tag.encode()).digest() + bytes([vocabulary is None])
        if (known := self._known(key)) is None:  # An agent sends the same schemas with every turn.
            with self._child() as child:
                if (known := self._known(key)) is None:  # Another thread may have tried the same tag meanwhile.
                    try:
                        self._faults.put(key, known := child.attempt(tag, vocabulary, source or tag) or "")
                    except TimeoutError:
                        self._faults.put(key, time.monotonic())
                        raise
        return known or None

    def refusals(self, tag: str, tokens: dict[int, bytes], stop_id: int, replies: list[list[int]]) -> list[int | None]:
        """For each reply, the place of the first token that the grammar refuses. The vocabulary has only `tokens`."""
        with self._child() as child:
            answer: list[int | None] | str = child.ask(("follow", tag, tokens, stop_id, replies))
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer

    def _known(self, key: bytes) -> str | None:
        if not isinstance(known := self._faults.get(key), float):
            return known
        if time.monotonic() - known < _TIMED_OUT_FOR_S:
            raise TimeoutError
        return None

    @contextmanager
    def _child(self) -> Iterator[_Child]:
        try:
            child = self._idle.get(timeout=_QUEUE_TIMEOUT_S)
        except queue.Empty:
            raise BlockingIOError from None
        try:
            yield child
        finally:
            self._idle.put(child)


def _read_line(process: "subprocess.Popen[bytes]", timeout_s: float) -> bytes:
    assert process.stdout is not None
    waiting = select.poll()
    waiting.register(process.stdout, select.POLLIN)
    return bytes(process.stdout.readline()) if waiting.poll(timeout_s * 1000) else b""


probe = GrammarProbe()
