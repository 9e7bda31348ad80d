"""The program that `probe.py` runs to try grammars. It is run by its path, so it may import nothing of Baton's."""

import importlib.util
import json
import os
import pickle
import re
import sys
from unittest.mock import Mock

_MEMORY_BYTES = 4 * 2**30


def _load_xgrammar_alone() -> None:
    """Make xgrammar importable without torch and Transformers, which would take most of the child's time to start.

    It needs them only for masks and for their tokenizers, so the package is registered without being run.
    """
    sys.modules["torch"] = None  # type: ignore[assignment]
    spec = importlib.util.find_spec("xgrammar")
    assert spec is not None
    sys.modules["xgrammar"] = importlib.util.module_from_spec(spec)
    importlib.import_module("xgrammar.load_binding")
    importlib.import_module("xgrammar.exception")
    # The binding does without torch. The Python files name both packages in their annotations.
    sys.modules["torch"], sys.modules["transformers"] = Mock(), Mock()


def _follow(tag: str, tokens: dict[int, bytes], stop_id: int, replies: list[list[int]]) -> list[int | None]:
    from xgrammar.compiler import GrammarCompiler
    from xgrammar.matcher import GrammarMatcher
    from xgrammar.tokenizer_info import TokenizerInfo

    info = TokenizerInfo([tokens.get(token, b"") for token in range(max(tokens) + 1)], stop_token_ids=stop_id)
    compiled = GrammarCompiler(info, max_threads=1, cache_enabled=False).compile_structural_tag(tag)
    matchers = [(GrammarMatcher(compiled), reply) for reply in replies]
    return [next((at for at, token in enumerate(ids) if not each.accept_token(token)), None) for each, ids in matchers]


def _serve(alarm_s: int) -> None:
    """Read pickled questions from standard input, and answer each with a line of JSON. A string is a fault."""
    _load_xgrammar_alone()
    import resource
    import signal

    import psutil
    from xgrammar.compiler import GrammarCompiler
    from xgrammar.grammar import Grammar
    from xgrammar.tokenizer_info import TokenizerInfo

    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    os.nice(10)  # A slow grammar must not take the cores from the replies that run.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("null", flush=True)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        kind, tag, *rest = pickle.load(sys.stdin.buffer)
        signal.alarm(alarm_s)  # In case the replica has died meanwhile.
        answer: list[int | None] | str | None = None
        try:
            if kind == "follow":
                answer = _follow(tag, *rest)
            else:
                compiles, tokens = rest
                if tokens:
                    compiler = GrammarCompiler(TokenizerInfo(tokens), max_threads=4, cache_enabled=False)
                (compiler.compile_structural_tag if compiles else Grammar.from_structural_tag)(tag)
        except Exception as error:  # It raises several unrelated classes.
            answer = re.sub(r"\[\d\d:\d\d:\d\d\] \S+: ", "", str(error)).strip().split("\n")[0][:300] or "it is wrong"
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
