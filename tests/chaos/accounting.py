"""A mixed run with kills, after which the usage in the store must be the sum of the replies' own."""

import asyncio
import json
from collections import Counter
from itertools import count

from openai import AsyncOpenAI

from tests.chaos.traffic import APIS, KINDS, request, session, waves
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


async def batch(arena, count):
    """Every stage is killed while a batch runs."""
    url, before = arena.server.url, await _charged(arena.server.url)
    path, body = request("chat", "prose")
    body = {"model": "m", "messages": body["messages"]}
    lines = [
        json.dumps({"custom_id": str(number), "url": path, "method": "POST", "body": body}) for number in range(count)
    ]
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="loud", max_retries=10) as sdk:
        file = await sdk.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")
        made = await sdk.batches.create(input_file_id=file.id, endpoint=path, completion_window="24h")

        async def reached(condition):
            async with asyncio.timeout(300):
                while not condition(found := await sdk.batches.retrieve(made.id)):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            return found

        at_kills = []
        for name in ("Ingress", "Generate-m", "Postprocess", "Preprocess"):
            found = await reached(lambda each: each.request_counts.completed >= min(max([0, *at_kills]) + 1, count))
            at_kills.append(found.request_counts.completed)
            await arena.kill(name)
            await arena.whole()
        made = await reached(lambda each: each.status not in ("in_progress", "finalizing"))
        results = list(map(json.loads, (await sdk.files.content(made.output_file_id)).content.splitlines()))
    await asyncio.sleep(2)
    bodies = [result["response"]["body"] for result in results]
    is_once = sorted(int(result["custom_id"]) for result in results) == list(range(count))
    is_whole = {each["choices"][0]["message"]["content"] for each in bodies} == {waves(11)}
    charged = (await _charged(url))["loud"] - before.get("loud", Counter())
    is_equal = charged == sum((counts_of(each["usage"]) for each in bodies), Counter())
    text = f"{len(results):,} answers to {count:,} lines, with kills after {at_kills}. "
    text += f"Each once: {is_once}. Each whole: {is_whole}. The usage is their sum: {is_equal}."
    return is_once and is_whole and is_equal and at_kills[1] < count, text
