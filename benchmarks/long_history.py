"""Preprocessing an agent's long history, beside Transformers' `apply_chat_template`.

python -m benchmarks.long_history [MODEL]
"""

import random
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import AutoTokenizer

from benchmarks.load import WORDS
from deployments.contracts.request import Conversation, Message, Request
from deployments.model.files import small_files
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.build.resolve import resolve
from serve_app.settings.application import ModelSettings

REPEATS = 5
TURN_WORDS = 490
CACHED_TARGET = 0.1
LINEAR_TARGET = 12


def turns(count: int, chance: random.Random) -> list[Message]:
    """Each has about 500 tokens."""
    texts = (" ".join(chance.choices(WORDS, k=TURN_WORDS)) for _ in range(count))
    return [Message("assistant" if place % 2 else "user", text) for place, text in enumerate(texts)]


def timed(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1000


def peak_mib(work: Callable[[], Any]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def compare(title: str, ours: list[float], theirs: list[float], target: float) -> bool:
    ratio = statistics.median(ours) / statistics.median(theirs)
    figures = [f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})" for values in (ours, theirs)]
    print(f"{title}: {figures[0]} against {figures[1]}, ratio {ratio:.3f} (target: at most {target})")
    return ratio <= target


def main() -> int:
    source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = resolve(ModelSettings(source=source, name="m", engine_args={"max_model_len": 2_000_000}), "replay")
    peer = AutoTokenizer.from_pretrained(small_files(model.spec.tokenizer), model_max_length=10**9)
    preprocessor, chance = Preprocessor(model), random.Random(0)

    def prepare(messages: list[Message]) -> list[int]:
        request = Request(model="m", inputs=[Conversation(messages=messages)])
        return preprocessor.prepare(request).sequences[0].prompt_ids

    history, ours, theirs = turns(201, chance), [], []
    print(f"{len(prepare(history))} tokens")
    for _ in range(REPEATS):
        history += turns(3, chance)[1:]
        # As after a request has been read: no string is one that the cache holds.
        ours.append(timed(partial(prepare, [Message(m.role, m.content.encode().decode()) for m in history])))
        plain = [{"role": message.role, "content": message.content} for message in history]
        apply = partial(peer.apply_chat_template, plain, tokenize=True, add_generation_prompt=True, return_dict=False)
        theirs.append(timed(apply))
        assert prepare(history) == apply()
    met = [compare("One turn more, ms", ours, theirs, CACHED_TARGET)]
    for title, measure in (("Uncached and ten times as long, ms", timed), ("The same, MiB of Python's heap", peak_mib)):
        runs = [[measure(partial(prepare, turns(count, chance))) for count in (2001, 201)] for _ in range(REPEATS)]
        met.append(compare(title, [long for long, _ in runs], [short for _, short in runs], LINEAR_TARGET))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
