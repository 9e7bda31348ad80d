"""The four stages' logic in one process, joined by the real relay but without Ray."""

import asyncio
import json
import pickle
from functools import partial

import httpx2
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from deployments.contracts.steps import GenerateItem
from deployments.generate.engines import start_engine
from deployments.generate.generator import Generator
from deployments.model.cache import ModelCache
from deployments.postprocess.reply import Reply
from deployments.preprocess.answering import Answerer
from deployments.preprocess.preprocessor import Preprocessor
from deployments.transport.relay import Receiver, Sender
from serve_app.access.keys import Keys
from serve_app.api.responses.backend import ResponsesBackend
from serve_app.discovery.catalogue import Catalogue
from serve_app.ingress.app import make_app
from serve_app.ingress.services import Services
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings
from serve_app.store.database import Database


class Call:
    """A streaming call. As over a network, frames that are on their way are lost if it is cancelled."""

    def __init__(self, frames, delay=lambda: 0):
        self.count = 0
        self._delay = delay
        self._wire = asyncio.Queue()
        self._callee = asyncio.create_task(self._run(frames))

    async def _run(self, frames):
        try:
            async for frame in frames:
                self.count += 1
                self._wire.put_nowait(frame)
                await asyncio.sleep(0)
        finally:
            self._wire.put_nowait(None)

    async def __aiter__(self):
        while (frame := await self._wire.get()) is not None:
            for _ in range(self._delay()):
                await asyncio.sleep(0)
            yield frame

    def cancel(self):
        self._callee.cancel()


class MemoryKeyValueStore:
    def __init__(self):
        self.notes = {}

    async def put(self, key, value, overwrite=True):
        await asyncio.sleep(0)
        if (is_new := key not in self.notes) or overwrite:
            self.notes[key] = value
        return is_new

    async def read(self, prefix):
        await asyncio.sleep(0)
        return {key: value for key, value in self.notes.items() if key.startswith(prefix)}

    async def delete(self, key):
        await asyncio.sleep(0)
        self.notes.pop(key, None)


def crossed(value):
    return pickle.loads(pickle.dumps(value))


class LocalGraph:
    """With a `store`, enter it. Several on one store are like Ingress replicas, each with an engine of its own."""

    def __init__(self, model, *, store="off", keys=(), sealing_keys=(), kv_store=None, engine=None, **settings):
        self.model = model
        self.engine = engine or start_engine(model)
        self.prompts = []
        answerer = Answerer(ModelCache([model.spec], lambda _: Preprocessor(model)))
        self.generator = Generator(model, self.engine)
        self.calls = {"Generate": [], "Postprocess": []}
        receiver, generate_sender, reply_sender = Receiver(GenerateItem), Sender(), Sender()

        def generate(address, prompt):
            call = Call(generate_sender.stream(address, partial(self.generator.generate, crossed(prompt))))
            self.calls["Generate"].append(call)
            return call

        def reply(address, prompt, _guest):
            self.prompts.append(prompt)
            call = Call(reply_sender.stream(address, lambda send: Reply(model, prompt, receiver, send).run(generate)))
            self.calls["Postprocess"].append(call)
            return call

        async def preprocess(_key, asks):
            return crossed(await answerer.answer(asks))

        async def details():
            running = {"status": "HEALTHY", "target_num_replicas": 1, "replicas": [{"state": "RUNNING"}]}
            deployments = dict.fromkeys(("Preprocess", "Postprocess", model.spec.deployment), running)
            return {"applications": {"baton": {"status": "RUNNING", "deployments": deployments}}}

        self.pipeline = Pipeline(Catalogue([model.spec]), preprocess, reply)
        settings = Settings(models=[{"source": "unused"}], **settings)
        self.database = None if store == "off" else Database(store)
        self.state = ResponsesBackend(self.pipeline, settings, self.database, list(sealing_keys))
        keys = keys if isinstance(keys, Keys) else Keys(keys)
        self.services = Services(
            "baton", settings, self.pipeline, self.state, keys, kv_store or MemoryKeyValueStore(), details
        )
        self.app = make_app(self.services)
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.app), base_url="http://baton")

    async def __aenter__(self):
        if self.database:
            await self.database.open()
        self.services.start()
        return self

    async def __aexit__(self, *_):
        await self.services.close()

    def cut(self, stage):
        """End every call to a stage, as the death of its replica does."""
        while self.calls[stage]:
            self.calls[stage].pop().cancel()

    def replace_engine(self):
        self.engine.close()
        self.engine = start_engine(self.model)
        self.generator = Generator(self.model, self.engine)

    def last_prompt(self):
        return self.model.tokenizer.decode(self.prompts[-1].sequences[0].prompt_ids)

    def openai(self, api_key="none"):
        return AsyncOpenAI(
            base_url="http://baton/v1",
            api_key=api_key,
            http_client=self.http,
            max_retries=0,
            _strict_response_validation=True,
        )

    def anthropic(self, api_key="none"):
        return AsyncAnthropic(
            base_url="http://baton",
            api_key=api_key,
            http_client=self.http,
            max_retries=0,
            _strict_response_validation=True,
        )

    async def post(self, path, status=200, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return events(response.text) if body.get("stream") and status == 200 else response.json()

    async def chat(self, prompt="hello", **body):
        return await self.post("/v1/chat/completions", **{"prompt": prompt} | body)

    async def respond(self, input="hello", **body):
        return await self.post("/v1/responses", input=input, **body)

    async def message(self, turns="hello", **body):
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        return await self.post("/v1/messages", messages=turns, **{"max_tokens": 500} | body)

    async def get(self, path, status=200, **query):
        response = await self.http.get(path, params=query)
        assert response.status_code == status, response.text
        return events(response.text) if query.get("stream") and status == 200 else response.json()

    async def complete(self, prompt="hello", **body):
        return await self.post("/v1/completions", prompt=prompt, **body)


def events(stream):
    *frames, rest = stream.split("\n\n")
    assert rest == ""
    if not stream.startswith("event: message_start"):
        assert frames.pop() == "data: [DONE]"
    return [event(frame) for frame in frames if not frame.startswith(":")]


def event(frame):
    name, _, data = frame.rpartition("\n")
    payload = json.loads(data.removeprefix("data: "))
    assert name == (f"event: {payload['type']}" if "type" in payload else "")
    return payload


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
