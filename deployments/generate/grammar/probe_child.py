"""The program that `probe.py` runs to try grammars. It is run by its path, so it may import nothing of Baton's."""

import importlib.util
import json
import os
import pickle
import re
import sys

_MEMORY_BYTES = 4 * 2**30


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


def _serve(alarm_s: int) -> None:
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
        signal.alarm(alarm_s)  # In case the replica has died meanwhile.
        if tokens:
            compiler = GrammarCompiler(TokenizerInfo(tokens), max_threads=4, cache_enabled=False)
        try:
            (compiler.compile_structural_tag if compiles else Grammar.from_structural_tag)(tag)
            fault = None
        except Exception as error:  # It raises several unrelated classes.
            fault = re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300] or "it is wrong"
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
