"""Tries a client's schema in a child process before the engine sees it.

On some schemas xgrammar runs for ever or takes all memory. A thread cannot be stopped, but a process can be killed.
This file is both the parent's side, `GrammarProbe`, and the child's program, `_serve`.
"""

import atexit
import hashlib
import importlib.util
import json
import os
import pickle
import re
import select
import subprocess
import sys
import threading
from collections.abc import Callable

from cachetools import LRUCache

TIMEOUT_S = 20
_START_TIMEOUT_S = 120
_QUEUE_TIMEOUT_S = 60
_MEMORY_BYTES = 4 * 2**30
_MAX_RESULTS = 20_000
_COSTLY = re.compile(r'"(?:pattern\w*|regex|grammar|(?:min|max)(?:Length|Items|Properties))"')
_COSTLY_SIZE = 20_000

GetVocabulary = Callable[[], list[bytes]]


class GrammarProbe:
    """Owns the child process, which tries one grammar at a time. Any thread may call it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self._vocabulary: GetVocabulary | None = None
        self._results: LRUCache[bytes, str | None] = LRUCache(_MAX_RESULTS)
        self._results_lock = threading.Lock()
        self._process_lock = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._is_ready, self._vocabulary = False, None
            # The file is run by its path, because a new interpreter may not find the packages that a replica finds.
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def fault(self, tag: str, vocabulary: GetVocabulary | None) -> str | None:
        """Return why xgrammar refuses the structural tag, or None if it accepts it. This blocks.

        Without a `vocabulary` the tag is only parsed, never compiled. Raises `TimeoutError` if the child ran out of
        time or memory, and `BlockingIOError` if other threads kept it busy for too long.
        """
        key = hashlib.sha256(tag.encode()).digest() + bytes([vocabulary is None])
        if (known := self._known(key)) != "":  # An agent sends the same schemas with every turn.
            return known
        if not self._process_lock.acquire(timeout=_QUEUE_TIMEOUT_S):
            raise BlockingIOError
        try:
            if (known := self._known(key)) == "":
                known = self._try(tag, vocabulary)
                with self._results_lock:
                    self._results[key] = known
            return known
        finally:
            self._process_lock.release()

    def _known(self, key: bytes) -> str | None:
        """The remembered result, or "" if there is none."""
        with self._results_lock:
            return self._results.get(key, "")

    def _try(self, tag: str, vocabulary: GetVocabulary | None) -> str | None:
        process = self.start()
        assert process.stdin is not None
        if not self._is_ready and not _read_line(process, _START_TIMEOUT_S):
            self.stop()
            raise RuntimeError("The process that tries grammars did not start.")
        self._is_ready = True
        # Compiling doubles the wait for a new schema, so it is tried only where it can be slow.
        compiles = vocabulary is not None and (len(tag) > _COSTLY_SIZE or bool(_COSTLY.search(tag)))
        tokens = None
        if vocabulary and compiles and vocabulary != self._vocabulary:
            self._vocabulary, tokens = vocabulary, vocabulary()
        pickle.dump((tag, compiles, tokens), process.stdin)
        process.stdin.flush()
        if not (answer := _read_line(process, TIMEOUT_S)):
            self.stop()
            self.start()
            raise TimeoutError
        fault: str | None = json.loads(answer)
        return fault


def _read_line(process: "subprocess.Popen[bytes]", timeout_s: float) -> bytes:
    assert process.stdout is not None
    waiting = select.poll()
    waiting.register(process.stdout, select.POLLIN)
    return bytes(process.stdout.readline()) if waiting.poll(timeout_s * 1000) else b""


def _load_xgrammar_without_torch() -> None:
    """Make xgrammar's parser and compiler importable without torch, which would double the child's time to start.

    Only its matcher needs torch, but its `__init__` imports that. So the package is registered without being run.
    """
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # Or it warns that torch is missing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    spec = importlib.util.find_spec("xgrammar")
    assert spec is not None
    sys.modules["xgrammar"] = importlib.util.module_from_spec(spec)
    importlib.import_module("xgrammar.load_binding")
    importlib.import_module("xgrammar.exception")


def _serve() -> None:
    """Read pickled grammars from standard input, and answer each with a line of JSON: its fault, or null."""
    _load_xgrammar_without_torch()
    import resource
    import signal

    import psutil
    from xgrammar.compiler import GrammarCompiler
    from xgrammar.grammar import Grammar
    from xgrammar.tokenizer_info import TokenizerInfo

    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("null", flush=True)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        tag, compiles, tokens = pickle.load(sys.stdin.buffer)
        signal.alarm(2 * TIMEOUT_S)  # In case the replica has died meanwhile.
        if tokens:
            compiler = GrammarCompiler(TokenizerInfo(tokens), max_threads=4, cache_enabled=False)
        try:
            (compiler.compile_structural_tag if compiles else Grammar.from_structural_tag)(tag)
            fault = None
        except Exception as error:  # It raises several unrelated classes.
            fault = re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300] or "it is wrong"
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


probe = GrammarProbe()

if __name__ == "__main__":
    _serve()
