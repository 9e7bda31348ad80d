"""The deployments' state according to Serve's controller. Asking never starts one that is scaled to zero."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from deployments.contracts.model import ModelSpec
from serve_app.discovery.catalogue import Catalogue

logger = logging.getLogger("ray.serve")

Details = dict[str, Any]
ModelState = Literal["ready", "starting", "asleep", "failed"]

PUBLISHED = "baton_model"
"""The key in a Generate deployment's `user_config` under which a model's own application gives its spec."""
ROOT = "Root"
"""The deployment of such an application that never runs."""
FRESH_S = 1.0
DISCOVERY_S = 3.0


def _running(deployment: Details) -> int:
    return sum(replica["state"] == "RUNNING" for replica in deployment["replicas"])


def _state(deployment: Details | None) -> ModelState:
    if deployment and _running(deployment):
        return "ready"
    if deployment and deployment["status"] in ("DEPLOY_FAILED", "UNHEALTHY"):
        return "failed"
    return "asleep" if deployment and not deployment["target_num_replicas"] else "starting"


class ClusterStatus:
    """The state of the deployments, and the external models. While the controller is down, its last answer is used."""

    def __init__(
        self, application: str, catalogue: Catalogue, patterns: list[str], fetch: Callable[[], Awaitable[Details]]
    ) -> None:
        self.application = application
        self.details: Details = {"applications": {}}
        self._catalogue = catalogue
        self._patterns = patterns
        self._fetch = fetch
        self._fetching: asyncio.Task[None] | None = None
        self._fetched_at = -FRESH_S
        self._is_ready = False

    def models(self) -> list[ModelSpec]:
        return list(self._catalogue.models.values())

    async def refresh(self, timeout_s: float = 1) -> None:
        if (self._fetching is None or self._fetching.done()) and time.monotonic() - self._fetched_at >= FRESH_S:
            self._fetching = asyncio.create_task(self._update(), context=contextvars.Context())
        if self._fetching:
            await asyncio.wait([self._fetching], timeout=timeout_s)

    async def discover(self) -> None:
        while self._patterns:
            await asyncio.sleep(DISCOVERY_S)
            await self.refresh()

    async def is_ready(self) -> bool:
        """True once the shared stages and any one model are up. It then stays true, whatever happens to a model."""
        if not self._is_ready:
            await self.refresh()
            stages = self._deployments(self.application)
            is_shared_up = all(
                _state(stages.get(name)) in ("ready", "asleep") for name in ("Preprocess", "Postprocess")
            )
            self._is_ready = is_shared_up and not {"ready", "asleep"}.isdisjoint(self.states().values())
        return self._is_ready

    def states(self) -> dict[str, ModelState]:
        return {
            name: _state(self._deployments(spec.application or self.application).get(spec.deployment))
            for name, spec in self._catalogue.bases.items()
        }

    def applications(self) -> list[str]:
        return list(
            dict.fromkeys([self.application, *filter(None, (s.application for s in self._catalogue.bases.values()))])
        )

    def replicas(self) -> Iterator[tuple[str, int, int]]:
        """Each deployment's name, with how many replicas run and how many should."""
        deployments = {name: found for app in self.applications() for name, found in self._deployments(app).items()}
        deployments.pop(ROOT, None)
        return ((name, _running(found), found["target_num_replicas"]) for name, found in deployments.items())

    def _deployments(self, application: str) -> dict[str, Details]:
        found: dict[str, Details] = self.details["applications"].get(application, {}).get("deployments", {})
        return found

    async def _update(self) -> None:
        try:
            details = await asyncio.wait_for(self._fetch(), 30)
            for name, application in details["applications"].items():
                # While Serve builds a changed application, or if it cannot, it lists none of the old deployments.
                application["deployments"] = application["deployments"] or self._deployments(name)
            self.details = details
            self._catalogue.set_externals(list(self._externals()))
        except Exception as error:
            logger.warning("Serve's controller did not give the graph's state: %r", error)
        self._fetched_at = time.monotonic()

    def _externals(self) -> Iterator[ModelSpec]:
        for name, application in sorted(self.details["applications"].items()):
            if application["status"] == "DELETING" or not any(fnmatchcase(name, p) for p in self._patterns):
                continue
            for deployment in application["deployments"].values():
                config = deployment["deployment_config"].get("user_config")
                if isinstance(config, dict) and PUBLISHED in config:
                    try:
                        yield replace(msgspec.convert(config[PUBLISHED], ModelSpec), application=name)
                    except msgspec.ValidationError as error:
                        logger.error("The model of the application %r cannot be read: %s", name, error)
