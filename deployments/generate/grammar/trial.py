"""Trying a client's schema in another process. On some, xgrammar runs for ever, and a thread cannot be stopped."""

import atexit
import json
import re
import select
import subprocess
import sys
import threading

TIMEOUT_S = 10
TOO_SLOW = "it takes too long or too much memory"
_START_S = 120
_MEMORY_BYTES = 4 * 2**30


class Trial:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self._turn = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._is_ready = False
            # By its path, since a replica's modules may be found by other ways than a new interpreter's.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        return self._process

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def fault(self, tag: str) -> str | None:
        """Why xgrammar cannot read the structural tag, if it cannot. Blocks."""
        with self._turn:
            process = self.start()
            assert process.stdin is not None
            if not self._is_ready and not _line(process, _START_S):
                self.stop()
                raise RuntimeError("The process that tries grammars did not start.")
            self._is_ready = True
            process.stdin.write(tag.encode() + b"\n")
            process.stdin.flush()
            if not (answer := _line(process, TIMEOUT_S)):
                self.stop()
                self.start()
                return TOO_SLOW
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
    for tag in sys.stdin:
        signal.alarm(2 * TIMEOUT_S)  # In case the replica has died meanwhile.
        try:
            xgrammar.Grammar.from_structural_tag(tag)
            fault = None
        except Exception as error:  # It raises several unrelated classes.
            fault = re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300]
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


trial = Trial()

if __name__ == "__main__":
    _serve()
