"""Ingress's calls to Preprocess, which small asks share."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from deployments.contracts.asks import SMALL_BYTES, Ask
from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Conversation, Message
from deployments.model.cache import ModelCache
from deployments.preprocess.answering import Answerer
from serve_app.pipeline.preprocess import MAX_SHARING, Asker
from tests.support.local import until
from tests.support.models import load


def shout(conversation):
    text = conversation.messages[0].content
    if text == "bad":
        raise InvalidRequest("No.")
    while text == "slow" and threading.current_thread() is threading.main_thread():
        pass
    return text.upper()


class Link:
    def __init__(self):
        self.calls, self.cancelled, self.active_requests = [], 0, asyncio.Event()
        self.active_requests.set()
        self._name = (spec := load().spec).name
        self._answerer = Answerer(ModelCache([spec], lambda _: SimpleNamespace(tokenize=shout)))
        self._asker = Asker(self._call)

    def ask(self, text):
        ask = Ask(self._name, None, {}, "tokenize", (Conversation(messages=[Message("user", text)]),))
        return asyncio.create_task(self._asker.ask(ask))

    async def _call(self, key, asks):
        self.calls.append((key is not None, len(asks)))
        try:
            await self.active_requests.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return await self._answerer.answer(asks)


@pytest.fixture
def link():
    return Link()


async def test_small_asks_share_calls_and_each_gets_its_own_answer(link):
    texts = [f"n{number}" for number in range(MAX_SHARING + 3)]
    refusal, *answers = await asyncio.gather(*map(link.ask, ["bad", *texts]))
    assert (type(refusal), answers) == (InvalidRequest, [text.upper() for text in texts])
    assert link.calls == [(False, MAX_SHARING), (False, 4)]


async def test_a_large_ask_goes_alone_and_by_its_key(link):
    assert await asyncio.gather(link.ask("a"), link.ask("b" * SMALL_BYTES)) == ["A", "B" * SMALL_BYTES]
    assert sorted(link.calls) == [(False, 1), (True, 1)]


async def test_a_small_ask_that_proves_slow_is_made_again_alone(link):
    assert await asyncio.gather(link.ask("slow"), link.ask("a")) == ["SLOW", "A"]
    assert link.calls == [(False, 2), (True, 1)]


@pytest.mark.parametrize("leaving", [1, 2])
async def test_a_shared_call_is_cancelled_only_with_its_last_ask(link, leaving):
    link.active_requests.clear()
    asks = [link.ask("a"), link.ask("b")]
    await until(lambda: link.calls)
    for ask in asks[:leaving]:
        ask.cancel()
    await asyncio.wait(asks[:leaving])
    link.active_requests.set()
    assert await asyncio.gather(*asks[leaving:], link.ask("c")) == ["B", "C"][leaving - 1 :]
    assert link.cancelled == leaving - 1
