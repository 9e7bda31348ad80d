"""A mixed run with kills, after which the usage in the store must be the sum of the replies' own."""

import asyncio
import json
from collections import Counter
from itertools import count

from tests.chaos.traffic import APIS, KINDS, request, session
from tests.support.usage import counts_of

LONG = {"model": "m", "input": "ebb and flow " * 100, "max_output_tokens": 400}


async def _events(response):
    response.raise_for_status()
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


async def _whole(http, number):
    path, body = request(APIS[number % 3], KINDS[number % 4])
    async with http.post(path, json=body | {"model": "m", "stream": bool(number % 5)}) as response:
        events = [event async for event in _events(response)] if number % 5 else [await response.json()]
    return [found for event in events if (found := event.get("response", event).get("usage"))][-1]


async def _begun(http, **fields):
    """Leaves a stream after a few tokens. That cancels it, unless it is in the background."""
    async with http.post("/v1/responses", json=LONG | fields | {"stream": True}) as response:
        events = _events(response)
        first, *_ = [await anext(events) for _ in range(12)]
        return first["response"]["id"]


async def _settled(http, response_id):
    while (found := await (await http.get(f"/v1/responses/{response_id}")).json())["status"] == "in_progress":  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    return found["usage"]


async def _cancelled(http, number):
    response_id = await _begun(http, background=bool(number % 2))
    if number % 2:
        await http.post(f"/v1/responses/{response_id}/cancel")
    return await _settled(http, response_id)


async def _charged(url):
    async with session(url, "ops") as http:
        rows = (await (await http.get("/v1/usage?by=key")).json())["data"]
    return {row.pop("key"): Counter(row) for row in rows}


async def usage(arena, users, kills):
    url, heard, is_over = arena.server.url, {"loud": Counter(), "quiet": Counter()}, False
    await asyncio.sleep(2)
    before, moves, cancelled = await _charged(url), arena.moves(), 0

    async def user(number):
        nonlocal cancelled
        async with session(url, key := list(heard)[number % 2]) as http:
            for turn in count(number):
                if is_over:
                    return
                cancelled += (leaves := turn % 7 == 0)
                counts = counts_of(await (_cancelled if leaves else _whole)(http, turn))
                heard[key] += counts

    working = asyncio.gather(*map(user, range(users)))
    for name in ("Generate-m", "Postprocess", "Preprocess") * kills:
        await asyncio.sleep(2)
        await arena.kill(name)
        await arena.whole()
    is_over = True
    await working
    async with session(url, "loud") as http:
        for _ in range(kills):  # Ingress dies with background responses in flight, and replies that have just ended.
            in_flight = await asyncio.gather(*(_begun(http, background=True) for _ in range(4)))
            ended = await asyncio.gather(*(_whole(http, number) for number in range(6)))
            await arena.kill("Ingress")
            await arena.whole()
            ended += [await _settled(http, response_id) for response_id in in_flight]
            heard["loud"] = sum(map(counts_of, ended), heard["loud"])
    after, moved = await _charged(url), arena.moves() - moves
    charged = {key: after[key] - before.get(key, Counter()) for key in heard}
    total = sum(heard.values(), Counter())
    text = (
        f"{total['requests']} replies ({cancelled} cancelled, {moved} moves) with {total['prompt_tokens']:,} prompt, "
    )
    text += f"{total['cached_tokens']:,} cached, {total['output_tokens']:,} output and {total['reasoning_tokens']:,} "
    text += "reasoning tokens. " + (
        "Every count of both keys is equal." if charged == heard else f"{charged} ≠ {heard}"
    )
    return charged == heard and moved > 0 and cancelled > 0, text
