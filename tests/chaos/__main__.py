"""`make chaos`: prints the table that the docs hold. Arguments pick the rows whose titles contain them."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from serve_app.settings.environment import NO_OUTSIDE_CONTACTS
from tests.chaos import accounting, fuzzers, neighbours, scenarios
from tests.chaos.commons import commons

ON_THE_GRAPH = {
    "10 SIGKILLs of Generate, 5 of Postprocess and 3 of Preprocess": (scenarios.kills, 10, 5, 3),
    "SIGSTOP of a Generate replica": (scenarios.freeze, True),
    "SIGKILL of the controller, and then of a Generate replica": (scenarios.controller,),
    "SIGKILL of Ingress": (scenarios.ingress,),
    "A rolling update of every stage": (scenarios.update,),
    "Every stage scaled from two to one": (scenarios.scale_down, 2),
    "SIGKILL of SmolLM2's only replica inside a constrained call": (scenarios.real_weights, 2),
    "320 clients at `max_requests: 32`": (scenarios.overload, 2, 32, 15, 1.25),
    "20,000 requests, a tenth of which leave": (scenarios.soak, 20_000),
}
WITH_SEVERAL_KEYS = {f"Another key: {title}": row for title, row in neighbours.ROWS.items()} | {
    "Usage, with two SIGKILLs of every stage": (accounting.usage, 24, 2),
    "A batch, with a SIGKILL of every stage": (accounting.batch, 4000),
}
FUZZERS = {
    "Ten minutes of schemathesis on the routes": fuzzers.routes,
    "Ten minutes of atheris on the parsers": fuzzers.parsers,
}


async def main(folder):
    results = []

    def chosen(table):
        return {title: row for title, row in table.items() if any(word in title for word in sys.argv[1:] or [""])}

    async def row(title, running):
        is_met, text = await running
        results.append(is_met)
        print(f"| {title} | {text} | {'yes' if is_met else 'NO'} |", flush=True)

    print("| Fault | Result | Met |\n| --- | --- | --- |")
    if rows := chosen(ON_THE_GRAPH):
        async with scenarios.arena(folder, users=48, verses=32, agents=16, history=85_000) as arena:
            for title, (scenario, *arguments) in rows.items():
                await row(title, scenario(arena, *arguments))
    if rows := chosen(WITH_SEVERAL_KEYS):
        (own := folder / "commons").mkdir()
        async with commons(own) as arena:
            for title, (scenario, *arguments) in rows.items():
                await row(title, scenario(arena, *arguments))
    await asyncio.gather(*(row(title, fuzzer(folder, 600)) for title, fuzzer in chosen(FUZZERS).items()))
    return all(results)


os.environ.update(NO_OUTSIDE_CONTACTS)
with tempfile.TemporaryDirectory(prefix="baton-chaos-") as name:
    sys.exit(not asyncio.run(main(Path(name))))
