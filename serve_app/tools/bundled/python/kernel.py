"""The program inside the sandbox. It is passed as text to an interpreter that may lack Baton, and is never imported.

Each line of its input holds a piece of code and a sentinel. It runs the code, and then writes the sentinel to show that
the output is complete. Nothing that it writes is trusted, because the model's code can change everything here except
the hard resource limits.
"""

import ast
import contextlib
import json
import linecache
import os
import random
import resource
import signal
import sys
import traceback
import types
from typing import Any

M_ARENA_MAX = -8


def restrict(memory: int, processes: int, cpu_s: int) -> None:
    limits = {"AS": memory, "FSIZE": memory, "NPROC": processes, "CPU": cpu_s, "NOFILE": 256, "CORE": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    with contextlib.suppress(Exception):  # glibc would reserve 64 MiB of the address space for each thread.
        __import__("ctypes").CDLL(None).mallopt(M_ARENA_MAX, 1)
    # Numerical libraries start a thread for each core that they see.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, random.sample(cores, min(len(cores), 2)))
    os.environ.clear()


def execute(code: str, name: str, variables: dict[str, Any]) -> None:
    """Run the code and, as a notebook does, print the value of its last expression."""
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree = ast.parse(code, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    parts: list[tuple[Any, str]] = [(tree, "exec"), *([(ast.Interactive([last]), "single")] if last else [])]
    for part, mode in parts:
        if awaitable := eval(compile(part, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), variables):
            __import__("asyncio").run(awaitable)


def time_is_up(*_: Any) -> None:
    raise KeyboardInterrupt("the time limit was reached")


def main() -> None:
    restrict(*map(int, sys.argv[1:]))
    sys.argv = [""]
    commands, own_pid = os.fdopen(os.dup(0)), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    notebook = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path.insert(0, "")
    for number, line in enumerate(commands, start=1):
        code, timeout_s, sentinel = json.loads(line)
        try:
            signal.signal(signal.SIGALRM, time_is_up)
            signal.setitimer(signal.ITIMER_REAL, timeout_s)
            execute(code, f"<cell {number}>", vars(notebook))
        except BaseException as error:
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if os.getpid() != own_pid:  # This is a child that the code forked, and it must not read commands.
            os._exit(0)
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os.write(1, sentinel.encode())


if __name__ == "__main__":
    main()
