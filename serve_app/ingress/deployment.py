"""The Ingress deployment."""

import logging
from typing import Any

from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import ModelSpec
from deployments.runtime.kv_store import RayKeyValueStore
from deployments.runtime.memory import limit_caches
from deployments.runtime.process import tune_process
from deployments.runtime.ray_private import serve_details
from deployments.telemetry import tracing
from deployments.transport.serve import ServeDeployment
from serve_app.access.keys import keys_from_environment, listed
from serve_app.access.sealing import SEALING_KEYS
from serve_app.http.origins import refuse_exposure
from serve_app.ingress.app import make_app
from serve_app.ingress.placement import refuse_several_nodes
from serve_app.ingress.services import Services
from serve_app.ingress.socket_protocol import use_own_protocol
from serve_app.settings.application import Settings
from serve_app.settings.store import default_url, spool_folder, sqlite_file
from serve_app.store.database import Database

logger = logging.getLogger("ray.serve")


async def _open_store(setting: str | None) -> Database | None:
    if setting == "off":
        return None
    database = Database(setting or default_url())
    if sqlite_file(database.url):
        await refuse_several_nodes(database.url)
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
    _is_up = False  # Serve calls `__del__` even if the constructor failed.

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        specs: list[ModelSpec],
        preprocess: DeploymentHandle[Any],
        postprocess: DeploymentHandle[Any],
        cache_mib: int,
    ) -> None:
        limit_caches(cache_mib)
        keys = keys_from_environment()
        refuse_exposure((await serve_details())["http_options"].get("host", HTTPOptions().host), keys, settings)
        self._services = Services(
            application=serve.get_replica_context().app_name,
            settings=settings,
            specs=specs,
            preprocess=ServeDeployment(preprocess),
            postprocess=ServeDeployment(postprocess),
            database=await _open_store(settings.store),
            keys=keys,
            sealing_keys=listed(SEALING_KEYS),
            kv_store=RayKeyValueStore(),
            serve_details=serve_details,
            spool_folder=spool_folder(settings.store or default_url()),
        )
        await self._services.cluster.refresh(timeout_s=30)
        tracing.provider()
        tune_process()
        self._app = make_app(self._services)
        use_own_protocol(self._services.active_requests.close_sockets)
        self._services.start()
        self._is_up = True

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def reconfigure(self, limits: dict[str, Any] | None) -> None:
        self._services.set_limits(limits or {})

    async def drain(self) -> None:
        await self._services.active_requests.drain()
        await self.__del__()

    async def __del__(self) -> None:
        if self._is_up:
            self._is_up = False
            await self._services.close()
