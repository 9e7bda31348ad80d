"""The Ingress deployment."""

import asyncio
import logging
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import ModelSpec
from deployments.handles import remote_method
from serve_app.api.gate import Gate
from serve_app.api.responses.state import State
from serve_app.api.routes import make_app
from serve_app.graph import Graph
from serve_app.keys import API_KEYS, Keys, listed
from serve_app.placement import refuse_several_nodes
from serve_app.readiness import Readiness
from serve_app.sealing import SEALING_KEYS
from serve_app.settings import Settings
from serve_app.store.database import Database
from serve_app.store.url import default_url, sqlite_file

logger = logging.getLogger("ray.serve")


async def _open_store(setting: str | None) -> Database | None:
    if setting == "off":
        return None
    database = Database(setting or default_url())
    if sqlite_file(database.url):
        await asyncio.to_thread(refuse_several_nodes, database.url)
    try:
        await database.open()
    except (ConnectionError, SettingsError) as error:
        # A server whose operator asked for no store must not fail for a read-only home folder.
        if setting and isinstance(error, SettingsError):
            raise
        logger.error("%s Until it can, requests that need it get a 503.", error)
    return database


@serve.ingress()
class Ingress:
    _state: State | None = None  # Serve calls `__del__` even if the constructor failed.

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        specs: list[ModelSpec],
        preprocess: DeploymentHandle[Any],
        postprocess: DeploymentHandle[Any],
    ) -> None:
        self._gate = Gate()
        graph = Graph(
            specs,
            prepare=remote_method(preprocess, "prepare"),
            tokenize=remote_method(preprocess, "tokenize"),
            detokenize=remote_method(preprocess, "detokenize"),
            reply=remote_method(postprocess, "reply", stream=True),
            is_ready=Readiness([spec.name for spec in specs]),
        )
        keys = Keys(listed(API_KEYS))
        self._state = State(graph, settings, await _open_store(settings.store), listed(SEALING_KEYS))
        self._state.start()
        self._app = make_app(graph, settings, self._gate, self._state, keys)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def drain(self) -> None:
        await self._gate.drain()
        await self.__del__()

    async def __del__(self) -> None:
        state, self._state = self._state, None
        if state:
            await state.close()
