"""Trying a client's schema in another process. On some, xgrammar runs for ever, and a thread cannot be stopped."""

import atexit
import hashlib
import json
import pickle
import re
import select
import subprocess
import sys
import threading
from collections.abc import Callable

TIMEOUT_S = 20
_START_S = 120
_TURN_S = 60
_MEMORY_BYTES = 4 * 2**30
_MAX_REMEMBERED = 20_000
_COSTLY = re.compile(r'"(?:pattern\w*|regex|grammar|(?:min|max)(?:Length|Items|Properties))"')
_COSTLY_SIZE = 20_000

Vocabulary = Callable[[], list[bytes]]


class GrammarProbe:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self._vocabulary: Vocabulary | None = None
        self._faults: dict[bytes, str | None] = {}
        self._turn = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._is_ready, self._vocabulary = False, None
            # By its path, since a replica's modules may be found by other ways than a new interpreter's.
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def fault(self, tag: str, vocabulary: Vocabulary) -> str | None:
        """Why xgrammar cannot take the structural tag, if it cannot. Blocks.

        A `TimeoutError` if it ran out of time or memory, and a `BlockingIOError` if other trials left it no turn.
        """
        key = hashlib.sha256(tag.encode()).digest()
        if (known := self._faults.get(key, "")) != "":  # An agent sends the same schemas with every turn.
            return known
        if not self._turn.acquire(timeout=_TURN_S):
            raise BlockingIOError
        try:
            if key not in self._faults:
                self._faults[key] = self._try(tag, vocabulary)
                if len(self._faults) > _MAX_REMEMBERED:
                    del self._faults[next(iter(self._faults))]
            return self._faults[key]
        finally:
            self._turn.release()

    def _try(self, tag: str, vocabulary: Vocabulary) -> str | None:
        process = self.start()
        assert process.stdin is not None
        if not self._is_ready and not _line(process, _START_S):
            self.stop()
            raise RuntimeError("The process that tries grammars did not start.")
        self._is_ready = True
        # Compiling doubles the wait for a new schema, so it is tried only where it can be slow.
        compiles, tokens = len(tag) > _COSTLY_SIZE or bool(_COSTLY.search(tag)), None
        if compiles and vocabulary != self._vocabulary:
            self._vocabulary, tokens = vocabulary, vocabulary()
        pickle.dump((tag, compiles, tokens), process.stdin)
        process.stdin.flush()
        if not (answer := _line(process, TIMEOUT_S)):
            self.stop()
            self.start()
            raise TimeoutError
        fault: str | None = json.loads(answer)
        return fault


def _line(process: "subprocess.Popen[bytes]", timeout_s: float) -> bytes:
    assert process.stdout is not None
    waiting = select.poll()
    waiting.register(process.stdout, select.POLLIN)
    return bytes(process.stdout.readline()) if waiting.poll(timeout_s * 1000) else b""


def _serve() -> None:
    import resource
    import signal

    import psutil
    import xgrammar

    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("null", flush=True)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        tag, compiles, tokens = pickle.load(sys.stdin.buffer)
        signal.alarm(2 * TIMEOUT_S)  # In case the replica has died meanwhile.
        if tokens:
            compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(tokens), max_threads=4, cache_enabled=False)
        try:
            (compiler.compile_structural_tag if compiles else xgrammar.Grammar.from_structural_tag)(tag)
            fault = None
        except Exception as error:  # It raises several unrelated classes.
            fault = re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300] or "it is wrong"
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


probe = GrammarProbe()

if __name__ == "__main__":
    _serve()
