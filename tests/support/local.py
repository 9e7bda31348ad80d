"""The four stages in one process, built and joined as on Ray, but with connections in memory."""

import asyncio
import json

import httpx2
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from deployments.contracts.prompt import Prompt
from deployments.generate.engines import start_engine
from deployments.generate.stage import GenerateStage
from deployments.postprocess.stage import PostprocessStage
from deployments.preprocess.stage import PreprocessStage
from deployments.transport.envelope import unpack
from serve_app.access.keys import Keys
from serve_app.ingress.app import make_app
from serve_app.ingress.services import Services
from serve_app.settings.application import Settings
from serve_app.store.database import Database
from tests.support.channels import MemoryDeployment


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


class LocalGraph:
    """With a `store`, enter it. Several on one store are like Ingress replicas, each with an engine of its own."""

    def __init__(
        self, model, *, store="off", keys=(), sealing_keys=(), kv_store=None, engine=None, spool_folder=None, **settings
    ):
        self.model = model
        self.engine = engine or start_engine(model)
        generate = GenerateStage(model, self.engine)
        self.generator = generate.generator
        self.stages = {"Generate": MemoryDeployment(generate.server)}
        preprocess = PreprocessStage([model.spec], lambda _: model)
        postprocess = PostprocessStage([model.spec], lambda _: self.stages["Generate"], lambda _: model)
        self.stages["Preprocess"] = MemoryDeployment(preprocess.server)
        self.stages["Postprocess"] = MemoryDeployment(postprocess.server)

        async def details():
            running = {"status": "HEALTHY", "target_num_replicas": 1, "replicas": [{"state": "RUNNING"}]}
            deployments = dict.fromkeys(("Preprocess", "Postprocess", model.spec.deployment), running)
            return {"applications": {"baton": {"status": "RUNNING", "deployments": deployments}}}

        self.database = None if store == "off" else Database(store)
        self.services = Services(
            application="baton",
            settings=Settings(models=[{"source": "unused"}], **settings),
            specs=[model.spec],
            preprocess=self.stages["Preprocess"],
            postprocess=self.stages["Postprocess"],
            database=self.database,
            keys=keys if isinstance(keys, Keys) else Keys(keys, has_hook="authenticate" in settings.get("hooks", {})),
            sealing_keys=list(sealing_keys),
            kv_store=kv_store or MemoryKeyValueStore(),
            serve_details=details,
            spool_folder=spool_folder,
        )
        self.pipeline, self.state = self.services.pipeline, self.services.state
        self.app = make_app(self.services)
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.app), base_url="http://baton")

    async def __aenter__(self):
        if self.database:
            await self.database.open()
        self.services.start(self.app)
        return self

    async def __aexit__(self, *_):
        await self.services.close()

    @property
    def prompts(self):
        """What Postprocess has been called with."""
        return [unpack(call.body, Prompt) for call in self.stages["Postprocess"].calls]

    def cut(self, stage):
        """Break every connection to a stage, as the death of its replica does."""
        self.stages[stage].cut()

    def replace_engine(self):
        self.engine.close()
        self.engine = start_engine(self.model)
        generate = GenerateStage(self.model, self.engine)
        self.generator = generate.generator
        self.stages["Generate"].set_replicas(generate.server)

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
