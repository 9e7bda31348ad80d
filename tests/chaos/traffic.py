"""Streams over the three APIs, each reduced to what must not change."""

import asyncio
import io
import json
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import starmap

import aiohttp

from tests.support.scripted import call

SCHEMA = {"type": "object", "properties": {"log": {"type": "string"}}, "required": ["log"]}
KINDS = ("prose", "call", "thought", "json")
APIS = ("chat", "responses", "messages")
_TEXTS = ("content", "reasoning", "arguments", "text", "thinking", "partial_json")
_PROMPT_COUNTS = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")


def waves(verses):
    return " ".join(f"wave {number} 🌊" for number in range(verses))


def script(verses):
    saga = waves(verses)
    outputs = [
        saga,
        call("note", log=saga),
        f"<think>{saga}</think>Done.",
        json.dumps({"log": saga}, ensure_ascii=False),
    ]
    return [{"when": f"({kind})", "output": output} for kind, output in zip(KINDS, outputs, strict=True)]


def request(api, kind):
    turns, tool = [{"role": "user", "content": f"({kind})"}], {"name": "note", "parameters": SCHEMA}
    form = {"type": "json_schema", "name": "log", "schema": SCHEMA} if kind == "json" else None
    if api == "chat":
        body = {"messages": turns, "tools": [{"function": tool}], "stream_options": {"include_usage": True}}
        body["response_format"] = form and {"type": "json_schema", "json_schema": form}
        return "/v1/chat/completions", body
    if api == "responses":
        return "/v1/responses", {"input": turns, "tools": [tool], "text": {"format": form}}
    tools = [{"name": "note", "input_schema": SCHEMA}]
    return "/v1/messages", {"messages": turns, "tools": tools, "max_tokens": 5000, "output_config": {"format": form}}


def _text(delta):
    if isinstance(delta, str):
        return delta
    calls = [_text(entry["function"]) for entry in delta.get("tool_calls") or ()]
    return "".join([*(delta.get(key) or "" for key in _TEXTS), *calls])


@dataclass
class Heard:
    status: int = 0
    retry_after: str | None = None
    text: str = ""
    endings: list = field(default_factory=list)
    """Every reason, error and count of output tokens."""
    prompt_tokens: int = 0
    id: str = ""
    pause_s: float = 0
    seconds: float = 0

    @property
    def reply(self):
        return self.status, self.text, self.endings, self.prompt_tokens


async def stream(http, path, body, heard=None):
    """`body` is the request's own fields, or else the whole of it in bytes."""
    heard, started, last = heard or Heard(), time.monotonic(), time.monotonic()
    data = body if isinstance(body, bytes) else json.dumps({"model": "m", "stream": True} | body).encode()
    try:
        async with http.post(path, data=io.BytesIO(data), headers={"content-type": "application/json"}) as response:
            heard.status, heard.retry_after = response.status, response.headers.get("retry-after")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[6:])
                choice = (event.get("choices") or [event])[0]
                delta, whole = choice.get("delta") or {}, event.get("response") or event
                if text := _text(delta):
                    heard.text += text
                    now = time.monotonic()
                    heard.pause_s, last = max(heard.pause_s, now - last), now
                usage = whole.get("usage") or {}
                heard.prompt_tokens = sum(usage.get(key) or 0 for key in _PROMPT_COUNTS) or heard.prompt_tokens
                heard.id = whole.get("id", heard.id)
                reason = delta.get("stop_reason") if isinstance(delta, dict) else None
                found = [
                    choice.get("finish_reason"),
                    reason,
                    whole.get("error"),
                    usage.get("output_tokens", usage.get("completion_tokens")),
                ]
                heard.endings += filter(None, found)
    except (aiohttp.ClientError, TimeoutError) as error:
        heard.endings.append(repr(error))
    heard.seconds = time.monotonic() - started
    return heard


def session(url, key=None):
    # A new connection for each request, since the proxy may close an idle one just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    headers = {"x-api-key": key} if key else {}
    return aiohttp.ClientSession(
        url, connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(600), read_bufsize=2**20
    )


@dataclass
class Outcome:
    replies: int = 0
    agents_replies: int = 0
    wrong: list = field(default_factory=list)
    pause_s: float = 0

    def judge(self, key, heard, expected):
        self.replies += 1
        self.pause_s = max(self.pause_s, heard.pause_s)
        if heard.reply != expected:
            counts = f"{heard.prompt_tokens} prompt tokens for {expected[-1]}"
            self.wrong.append((key, heard.status, len(heard.text), heard.endings, counts))
        return heard.reply == expected


async def undisturbed(url):
    keys = [(api, kind) for api in APIS for kind in KINDS]
    async with session(url) as http:
        heard = await asyncio.gather(*(stream(http, *request(*key)) for key in keys))
    assert all(one.status == 200 and "wave 9" in one.text and len(one.endings) in (1, 2) for one in heard), heard
    return {key: one.reply for key, one in zip(keys, heard, strict=True)}


@asynccontextmanager
async def streams(url, calm, users, agents):
    """Each user and agent asks again and again until the block ends. Half of the users get a call or JSON."""
    outcome, is_over = Outcome(), False

    async def user(number):
        key = APIS[number % 3], KINDS[number % 4]
        await asyncio.sleep(number / users * 2)
        while not is_over:
            if not outcome.judge(key, await stream(http, *request(*key)), calm[key]):
                await asyncio.sleep(1)

    async def work(number, agent):
        await asyncio.sleep(number / len(agents) * 2)
        while not is_over:
            await agent.take_turn(http, outcome)
            await asyncio.sleep(agent.pause_s)

    async with session(url) as http:
        running = asyncio.gather(*map(user, range(users)), *starmap(work, enumerate(agents)))
        await asyncio.sleep(2.5)
        try:
            yield outcome
            is_over = True
            await running
        finally:
            running.cancel()
