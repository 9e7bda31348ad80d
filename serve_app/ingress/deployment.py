"""The Ingress deployment."""

import logging
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.contracts.errors import InvalidRequest, SettingsError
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
from serve_app.ingress.calls import Calls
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


class _Replica(Calls):
    _is_up = False  # Serve calls `__del__` even if the constructor failed.

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        specs: list[ModelSpec],
        preprocess: DeploymentHandle[Any],
        postprocess: DeploymentHandle[Any],
        hooks: dict[str, DeploymentHandle[Any]],
        cache_mib: int,
    ) -> None:
        limit_caches(cache_mib)
        keys = keys_from_environment(has_hook=settings.hooks.authenticate is not None)
        details = await serve_details()
        if settings.http:
            refuse_exposure(details["http_options"].get("host", HTTPOptions().host), keys, settings)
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
            hook_handles=hooks,
            spool_folder=spool_folder(settings.store or default_url()),
        )
        await self._services.cluster.refresh(timeout_s=30)
        tracing.provider()
        tune_process()
        self._app = make_app(self._services)
        use_own_protocol(self._services.active_requests.close_sockets)
        self._services.start(self._app)
        self._is_up = True

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def reconfigure(self, limits: dict[str, Any] | None) -> None:
        self._services.set_limits(limits or {})

    async def drain(self) -> None:
        await self._services.stop_batches()
        await self._services.active_requests.drain()
        await self.__del__()

    async def __del__(self) -> None:
        if self._is_up:
            self._is_up = False
            await self._services.close()

    async def _called(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or not isinstance(arguments[0], Mapping):
            raise InvalidRequest("`handle.remote` takes the body of a Chat request, as a dict.")
        return await self.chat(arguments[0], **options)


class Ingress(serve.ingress()(_Replica)):  # type: ignore[misc]
    async def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Serve passes an HTTP request as ASGI's three arguments, and `handle.remote` its own."""
        is_http = len(arguments) == 3 and callable(arguments[1])
        return await (super().__call__(*arguments) if is_http else self._called(*arguments, **options))


class IngressWithoutHttp(_Replica):
    async def __call__(self, *arguments: Any, **options: Any) -> Any:
        return await self._called(*arguments, **options)
