"""The ASGI application: every API's routes, inside the middleware."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from deployments.contracts.errors import BatonError, InvalidRequest
from serve_app.api.batches.files import FileRoutes
from serve_app.api.batches.routes import BatchRoutes
from serve_app.api.chat.routes import chat_routes
from serve_app.api.chat.stored import StoredCompletionRoutes
from serve_app.api.completions.routes import completions_routes
from serve_app.api.messages.routes import MessageRoutes
from serve_app.api.models import ModelRoutes
from serve_app.api.operator.adapters import AdapterRoutes
from serve_app.api.operator.recordings import RecordingRoutes
from serve_app.api.operator.usage import usage_routes
from serve_app.api.pooling.routes import pooling_routes
from serve_app.api.responses.conversations import ConversationRoutes
from serve_app.api.responses.routes import ResponseRoutes
from serve_app.api.tokens import token_routes
from serve_app.http.admission import Admission
from serve_app.http.auth import require_key
from serve_app.http.errors import error_response
from serve_app.http.origins import check_origin
from serve_app.http.request_logging import log_requests
from serve_app.http.sending import keep_server_send
from serve_app.ingress.inspection import inspection_routes
from serve_app.ingress.operations import operation_routes
from serve_app.ingress.services import Services
from serve_app.telemetry.request_log import UNKNOWN_FAULT


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = InvalidRequest(f"{error.detail}: {http.method} {http.scope['path'][:200]}")
        return error_response(http.scope, refusal, error.status_code, error.headers)
    known = error if isinstance(error, BatonError) else BatonError(UNKNOWN_FAULT)
    return error_response(http.scope, known)


class _App(Starlette):
    def build_middleware_stack(self) -> ASGIApp:
        return keep_server_send(super().build_middleware_stack())


def make_app(services: Services) -> Starlette:
    pipeline, settings, state = services.pipeline, services.settings, services.state
    database, policies = services.database, services.access.policies
    generating = [
        *chat_routes(pipeline, settings, database),
        *completions_routes(pipeline, settings),
        *MessageRoutes(pipeline, settings, state.sealer).routes(),
        *ResponseRoutes(pipeline, settings, state).routes(),
    ]
    return _App(
        routes=[
            *generating,  # Starlette tries the routes in order.
            *pooling_routes(pipeline),
            *token_routes(pipeline, settings),
            *operation_routes(services),
            *ModelRoutes(pipeline, services.cluster).routes(),
            *ConversationRoutes(settings, state).routes(),
            *StoredCompletionRoutes(database).routes(),
            *FileRoutes(database, services.batches).routes(),
            *BatchRoutes(database, services.batches).routes(),
            *usage_routes(database, services.ledger, policies),
            *RecordingRoutes(database, services.recorder, policies).routes(),
            *AdapterRoutes(pipeline, services.adapters, policies).routes(),
            *inspection_routes(pipeline, generating),
        ],
        middleware=[
            Middleware(log_requests, services.log),
            Middleware(
                check_origin, settings.cors_origins, is_private=not services.keys and not settings.allow_keyless
            ),
            Middleware(require_key, services.keys, services.hooks),
            Middleware(services.active_requests.middleware),
            Middleware(Admission, services.access),
        ],
        exception_handlers=dict.fromkeys((BatonError, HTTPException, Exception), _on_error),
    )
