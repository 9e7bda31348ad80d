"""What one key can send within the documented limits, and whether a bystander on another key notices."""

import asyncio
import io
import json
import random
import resource
from collections import Counter
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import aiohttp

from tests.chaos.commons import ECHO, bystander
from tests.chaos.traffic import session

MAX_GAP_S, MAX_FIRST_TOKEN_S = 0.25, 0.5
MAX_GROWTH_MB = 1000
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ["the", "tide", "comes", "in", "and", "goes", "out", "again", "while", "small", "boats", "wait", "for", "water"]


def prose(tokens):
    return " ".join(random.choices(WORDS, k=tokens))


def tool(name, schema, **more):
    return {"function": {"name": name, "parameters": schema, **more}}


def slow_patterns():
    tools = [tool("note", {"patternProperties": {pattern: {"type": "string"} for pattern in ("^(a+)+$", "^(a|aa)+$")}})]
    return [(CHAT, {"prompt": "(key)", "tools": tools, "n": 4})] * 16


def stop_strings():
    stops = [f"{ECHO}{number}".ljust(4096, "x") for number in range(256)]
    return [(CHAT, {"prompt": "(echo)", "stop": stops, "max_tokens": 400, "n": 4, "stream": True})] * 4


def _turns(count, text):
    turns = [{"role": "assistant", "content": text}] * count + [{"role": "user", "content": "(prose)"}]
    return [("/v1/responses", {"input": turns}), ("/v1/messages", {"messages": turns, "max_tokens": 9})]


def assistant_items():
    return _turns(4999, "ebb") + _turns(20_000, "ebb") + _turns(20_000, "ebb and flow " * 120)


def most_items():
    return _turns(499_000, "ebb and flow and ebb")


def long_choices():
    body = {"prompt": prose(90_000), "n": 128, "max_tokens": 50, "stream": True}
    return [(CHAT, body), (CHAT, body | {"stop": "never"})]


def scored_echo():
    sizes = ((130_000, 20), (32_768, 1), (3120, 20), (130_000, None))
    return [(COMPLETIONS, {"prompt": [504] * n, "echo": True, "logprobs": top, "max_tokens": 1}) for n, top in sizes]


def many_choices():
    return [(COMPLETIONS, {"prompt": ["x"] * 8, "n": 128, "max_tokens": 50, "stream": True})]


def priorities():
    return [(COMPLETIONS, {"prompt": "x", "priority": -(2**31), "max_tokens": 100})] * 500


def many_tools():
    def tools():
        name = f"p{random.getrandbits(32)}"
        return [
            tool(f"t{number}", {"type": "object", "properties": {name: {"type": "string"}}}) for number in range(2048)
        ]

    return [
        (CHAT, {"prompt": "(prose)", "tools": tools(), "max_tokens": 9, "tool_choice": "required"}) for _ in range(2)
    ]


def slow_grammars():
    properties = {f"p{number}": {"type": "string"} for number in range(30_000)}
    schema = {"type": "object", "properties": properties, "minProperties": 10_000, "maxProperties": 15_000}
    return [(CHAT, {"prompt": "(prose)", "tools": [tool("note", schema, strict=True)], "max_tokens": 9})] * 4


def counting():
    paths = ("/tokenize", "/v1/messages/count_tokens") * 64
    return [(path, {"messages": [{"role": "user", "content": prose(85_000)}]}) for path in paths]


def largest_text():
    return [("/tokenize", {"prompt": prose(count), "return_token_strs": True}) for count in (6_000_000, 2**20)]


def many_ids():
    lists = [[504] * 4_000_000, *[[504] * 2**20] * 3, [504, 1] * 2**19]
    return [("/detokenize", {"tokens": ids, "return_pieces": True}) for ids in lists]


async def _send(http, path, data):
    try:
        async with http.post(path, data=io.BytesIO(data)) as response:
            async for _ in response.content.iter_any():
                pass
            return response.status
    except aiohttp.ClientError as error:
        return type(error).__name__


def _verdict(measured, statuses, expected, slack):
    is_quick = (
        measured["gap_s"] < MAX_GAP_S * slack
        and max(measured["first_s"], measured["health_s"]) < MAX_FIRST_TOKEN_S * slack
    )
    got = ", ".join(f"{count:,} × {status}" for status, count in sorted(statuses.items(), key=str))
    text = f"Longest gap {measured['gap_s'] * 1000:.0f} ms, first token {measured['first_s'] * 1000:.0f} ms."
    is_met = is_quick and not measured["failed"] and measured["asked"] > 0 and set(statuses) == expected
    return is_met, f"{text} The other key got {got}. {' '.join(measured['failed'])}".strip()


async def neighbour(arena, load, expected, slack=1):
    """`expected` are the statuses that show that the load arrived as it was meant. `slack` multiplies the targets."""
    bodies = [(path, json.dumps({"model": "m"} | body).encode()) for path, body in load()]
    process, sizes = arena.busiest("Preprocess"), []
    async with session(arena.server.url, "loud") as http, bystander(arena.server.url) as measured:
        sending = asyncio.gather(*(_send(http, *each) for each in bodies))
        while not sending.done():
            sizes.append(process.memory_info().rss)
            await asyncio.wait([sending], timeout=0.05)
    is_met, text = _verdict(measured, Counter(sending.result()), expected, slack)
    growth_mb = (max(sizes) - sizes[0]) / 1e6
    return is_met and growth_mb < MAX_GROWTH_MB, text + (
        f" Preprocess grew by {growth_mb:.0f} MB." if growth_mb > 50 else ""
    )


async def slow_bodies(arena, count, slack=1):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = urlsplit(arena.server.url)
    head = b"POST /tokenize HTTP/1.1\r\nhost: baton\r\nx-api-key: loud\r\ncontent-length: 1000\r\n\r\n{"

    async def status(reader):
        try:
            return int((await asyncio.wait_for(reader.readline(), 3)).split()[1])
        except TimeoutError:
            return "no answer yet"

    async with AsyncExitStack() as connections, bystander(arena.server.url) as measured:
        readers = []
        for _ in range(count):
            reader, writer = await asyncio.wait_for(asyncio.open_connection(address.hostname, address.port), 10)
            connections.callback(writer.close)
            writer.write(head)
            readers.append(reader)
            await asyncio.sleep(0.001)
        statuses = Counter(await asyncio.gather(*map(status, readers)))
    return _verdict(measured, statuses, {429, "no answer yet"}, slack)


ROWS = {
    "64 calls whose key sets a schema's patterns running for ever": (neighbour, slow_patterns, {200}),
    "256 stop strings of 4,096 characters, which follow 16 outputs for 400 tokens": (neighbour, stop_strings, {200}),
    "20,000 assistant items in a row, short and long, on Responses and Messages": (
        neighbour,
        assistant_items,
        {200, 400},
    ),
    "499,000 such items": (neighbour, most_items, {400}),
    "`n: 128` on a prompt of 90,000 tokens, with and without a stop string": (neighbour, long_choices, {200}),
    "The longest echoes, with and without `logprobs`, and a longer one": (neighbour, scored_echo, {200, 400}),
    "1,024 choices in one request": (neighbour, many_choices, {200}),
    "500 requests at once with the highest `priority`": (neighbour, priorities, {200}),
    "Two requests of 2,048 new tools": (neighbour, many_tools, {200}),
    "Four requests whose grammar times out": (neighbour, slow_grammars, {400}),
    "128 new texts of 85,000 tokens at once to `/tokenize` and `count_tokens`": (neighbour, counting, {200}),
    "30 MB of text to `/tokenize`, and 1,048,576 tokens": (neighbour, largest_text, {200, 400}),
    "4,200 slow bodies to `/tokenize`": (slow_bodies, 4200),
    "Four million ids to `/detokenize`, and four times 1,048,576": (neighbour, many_ids, {200, 413}),
}
