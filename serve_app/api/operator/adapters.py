"""vLLM's routes that load and unload a LoRA adapter."""

import asyncio
import uuid
from functools import partial

from msgspec.structs import replace
from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from deployments.contracts import request as neutral
from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import LoadedAdapter
from deployments.model.files import locate_adapter
from serve_app.access.policies import Policies
from serve_app.api.common.side_calls import warm
from serve_app.discovery import adapters
from serve_app.errors import NotFound, NotPermitted
from serve_app.http.auth import owner
from serve_app.http.body import Body, read_body, validated
from serve_app.pipeline.client import Pipeline
from serve_app.settings.validation import Lenient

MAX_ADAPTERS = 1000


class UnloadBody(Lenient):
    lora_name: str = Field(pattern=r"^[\w./:@-]{1,200}$")


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=1000, pattern="^[^\0]*$")
    model: str | None = None
    """Its base model. It is needed only if several take adapters."""
    load_inplace: bool = False


class AdapterRoutes:
    def __init__(self, pipeline: Pipeline, shared: adapters.SharedAdapters | None, policies: Policies) -> None:
        self._pipeline = pipeline
        self._catalogue = pipeline.catalogue
        self._shared = shared
        self._policies = policies

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/load_lora_adapter", self.load, methods=["POST"]),
            Route("/v1/unload_lora_adapter", self.unload, methods=["POST"]),
        ]

    async def load(self, http: Request) -> Response:
        body, shared = await self._read(http, LoadBody)
        name, loaded = body.lora_name, self._catalogue.loaded_adapters
        if name in self._catalogue.names and not (body.load_inplace and name in loaded):
            raise InvalidRequest(f"The name {name!r} is taken. `load_inplace` replaces a loaded adapter.", "lora_name")
        if len(loaded.keys() - {name}) >= MAX_ADAPTERS:
            raise InvalidRequest(f"At most {MAX_ADAPTERS:,} adapters can be loaded.")
        base = self._base(body.model)
        try:
            location, _ = await asyncio.to_thread(locate_adapter, body.lora_path)
        except SettingsError as error:
            raise InvalidRequest(str(error), "lora_path") from None
        adapter = LoadedAdapter(f"{name}@{uuid.uuid4().hex[:12]}", base.name, location)
        # One replica tries it, before any client can name it.
        trial = await self._pipeline.prepare(neutral.Request(model=base.name, inputs=["a"]))
        await warm(self._pipeline, replace(trial, adapter=adapter))
        await self._publish(shared, name, adapter)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} added successfully.")

    async def unload(self, http: Request) -> Response:
        body, shared = await self._read(http, UnloadBody)
        if body.lora_name not in self._catalogue.loaded_adapters:
            raise NotFound(f"No adapter was loaded as {body.lora_name!r}.", "lora_name")
        await self._publish(shared, body.lora_name, None)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} removed successfully.")

    async def _read(self, http: Request, schema: type[Body]) -> tuple[Body, adapters.SharedAdapters]:
        if self._shared is None:
            raise NotPermitted("Adapters cannot be changed at run time, since the setting `runtime_adapters` is off.")
        if not self._policies.is_admin(owner(http)):
            raise NotPermitted("Only an admin key can load and unload adapters.")
        body = await read_body(http, partial(validated, schema))
        await self._shared.read()
        return body, self._shared

    async def _publish(self, shared: adapters.SharedAdapters, name: str, adapter: LoadedAdapter | None) -> None:
        await shared.put(name, adapter)
        await asyncio.sleep(2 * adapters.FOLLOW_S)  # The client's next request may reach another replica.

    def _base(self, name: str | None) -> ModelSpec:
        able = {spec.name: spec for spec in self._catalogue.bases.values() if spec.engine_args.get("enable_lora")}
        name = self._catalogue.find(name).name if name else next(iter(able)) if len(able) == 1 else None
        if name not in able:
            names = ", ".join(map(repr, able)) or "none"
            raise InvalidRequest(
                f"`model` must name a model with `enable_lora`, of which this server has {names}.", "model"
            )
        return able[name]
