"""The routes for operators."""

import asyncio
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import Unavailable
from serve_app import inspector
from serve_app.http.auth import owner
from serve_app.http.replies import Json
from serve_app.ingress import openapi
from serve_app.ingress.cluster_view import cluster_view
from serve_app.ingress.services import Services


def operation_routes(services: Services) -> list[BaseRoute]:
    async def health(_: Request) -> Response:
        if not await services.cluster.is_ready():
            raise Unavailable("The server is starting.")
        return Json({"status": "ok"})

    async def release(_: Request) -> Response:
        return Json({"version": version("baton-serve")})

    async def metrics(http: Request) -> Response:
        policies = services.access.policies
        key = policies.readable(owner(http), None) if policies.has_admin else None
        return Response(await services.aggregator.text(key), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(http: Request) -> Response:
        return Json(await cluster_view(services, owner(http)))

    async def describe(http: Request) -> Response:
        return Json(
            await asyncio.to_thread(openapi.description) | {"servers": [{"url": http.scope.get("root_path") or "/"}]}
        )

    async def inspect(_: Request) -> Response:
        page, policy = inspector.page()
        return Response(page, media_type="text/html", headers={"content-security-policy": policy})

    return [
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", release),
        Route("/metrics", metrics),
        Route("/status", status),
        Route("/openapi.json", describe),
        Route("/", inspect),
    ]
