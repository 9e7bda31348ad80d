"""Running jobs on an engine."""

from deployments.contracts.prompt import Sequence
from deployments.contracts.request import Decoding, Sampling
from deployments.contracts.token_ids import pack_ids
from deployments.generate.engines.base import Job
from tests.support.models import load

STORY = "<|im_start|>user\nTell me a long story about the sea.<|im_end|>\n<|im_start|>assistant\n"


def job(
    prompt=STORY, max_tokens=8, stop=(), seed=None, generated=(), choice=0, score_prompt=False, grammar=None, **settings
):
    """Greedy unless a temperature is given. `settings` are fields of `Sampling` and `Decoding`."""
    sampling = {name: settings.pop(name) for name in Sampling.__struct_fields__ if name in settings}
    prompt_ids = load().tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    sequence = Sequence(
        choice=choice,
        packed_prompt=pack_ids(prompt_ids),
        max_tokens=max_tokens,
        seed=seed,
        generated_ids=list(generated),
    )
    return Job(
        sequence,
        Sampling(**{"temperature": 0} | sampling),
        Decoding(**settings),
        frozenset(stop),
        score_prompt,
        grammar,
    )


async def steps_of(engine, work):
    async with engine.run(work) as steps:
        return [step async for step in steps]


async def tokens_of(engine, work):
    return [token for step in await steps_of(engine, work) for token in step.token_ids]
