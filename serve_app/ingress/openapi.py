"""`/openapi.json`. The request bodies come from the classes that read them."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from serve_app.api.batches.routes import BatchBody
from serve_app.api.chat.reader import ChatBody
from serve_app.api.chat.stored import MetadataBody
from serve_app.api.completions.reader import CompletionsBody
from serve_app.api.messages.reader import CountBody, MessagesBody
from serve_app.api.operator.adapters import LoadBody, UnloadBody
from serve_app.api.pooling.reader import EmbeddingsBody, RerankBody, ScoreBody
from serve_app.api.responses.conversations import ConversationBody
from serve_app.api.responses.reader import ResponsesBody
from serve_app.api.tokens import DetokenizeBody, TokenizeChat, TokenizeText
from serve_app.http.paths import API_PATHS

_PAGE = {"after": "string", "order": "string", "limit": "integer"}
_QUERIES = {
    "GET /v1/responses/{id}": {"stream": "boolean", "starting_after": "integer"},
    "GET /v1/responses/{id}/input_items": _PAGE,
    "GET /v1/conversations/{id}/items": _PAGE,
    "GET /v1/chat/completions": _PAGE | {"model": "string"},
    "GET /v1/chat/completions/{id}/messages": _PAGE,
    "GET /v1/files": _PAGE | {"purpose": "string"},
    "GET /v1/batches": _PAGE,
    "GET /v1/usage": dict.fromkeys(("start", "end", "key", "model", "by", "format"), "string"),
    "GET /v1/recordings": {"key": "string", "id": "string", "before": "number", "limit": "integer"},
    **{f"POST /inspect/{api}": {"generate": "boolean"} for api in API_PATHS},
}
_TEXTS = {"GET /": "text/html", "GET /metrics": "text/plain", "GET /v1/files/{id}/content": "application/octet-stream"}
_TEXTS |= dict.fromkeys(("POST /v1/load_lora_adapter", "POST /v1/unload_lora_adapter"), "text/plain")
OPERATIONS: dict[str, tuple[str, *tuple[type[BaseModel], ...]]] = {
    "POST /v1/chat/completions": ("OpenAI Chat Completions", ChatBody),
    "GET /v1/chat/completions": ("List the stored chat completions",),
    "GET /v1/chat/completions/{id}": ("Retrieve a stored chat completion",),
    "POST /v1/chat/completions/{id}": ("Set a stored chat completion's metadata", MetadataBody),
    "DELETE /v1/chat/completions/{id}": ("Delete a stored chat completion",),
    "GET /v1/chat/completions/{id}/messages": ("List a stored chat completion's messages",),
    "POST /v1/completions": ("OpenAI Completions", CompletionsBody),
    "POST /v1/responses": ("Create a response", ResponsesBody),
    "POST /v1/responses/input_tokens": ("Count a response's prompt", ResponsesBody),
    "POST /v1/responses/compact": ("Replace a history with a sealed summary", ResponsesBody),
    "GET /v1/responses/{id}": ("Retrieve a response, or stream a background one",),
    "DELETE /v1/responses/{id}": ("Delete a response",),
    "POST /v1/responses/{id}/cancel": ("Cancel a background response",),
    "GET /v1/responses/{id}/input_items": ("List a response's context",),
    "POST /v1/conversations": ("Create a conversation", ConversationBody),
    "GET /v1/conversations/{id}": ("Retrieve a conversation",),
    "POST /v1/conversations/{id}": ("Set a conversation's metadata", ConversationBody),
    "DELETE /v1/conversations/{id}": ("Delete a conversation",),
    "GET /v1/conversations/{id}/items": ("List a conversation's items",),
    "POST /v1/conversations/{id}/items": ("Add items to a conversation", ConversationBody),
    "GET /v1/conversations/{id}/items/{item_id}": ("Retrieve an item",),
    "DELETE /v1/conversations/{id}/items/{item_id}": ("Delete an item",),
    "POST /v1/messages": ("Anthropic Messages", MessagesBody),
    "POST /v1/messages/count_tokens": ("Count a message's prompt", CountBody),
    "POST /v1/embeddings": ("OpenAI Embeddings", EmbeddingsBody),
    **{f"POST {prefix}/rerank": ("Sort documents by their relevance", RerankBody) for prefix in ("", "/v1", "/v2")},
    **{f"POST {prefix}/score": ("Score pairs of texts", ScoreBody) for prefix in ("", "/v1")},
    "POST /v1/files": ("Upload a batch's lines, as multipart/form-data",),
    "GET /v1/files": ("List the files",),
    "GET /v1/files/{id}": ("Describe a file",),
    "GET /v1/files/{id}/content": ("Download a file",),
    "DELETE /v1/files/{id}": ("Delete a file",),
    "POST /v1/batches": ("Create a batch", BatchBody),
    "GET /v1/batches": ("List the batches",),
    "GET /v1/batches/{id}": ("Retrieve a batch",),
    "POST /v1/batches/{id}/cancel": ("Cancel a batch",),
    "POST /v1/load_lora_adapter": ("Serve a LoRA adapter on all replicas", LoadBody),
    "POST /v1/unload_lora_adapter": ("Stop serving an adapter", UnloadBody),
    "GET /v1/models": ("List the models and their states",),
    "GET /v1/models/{name}": ("Retrieve a model",),
    "POST /tokenize": ("From text or messages to token ids", TokenizeText, TokenizeChat),
    "POST /detokenize": ("From token ids to text", DetokenizeBody),
    "POST /inspect/chat": ("A Chat request's prompt, raw output and parse", ChatBody),
    "POST /inspect/completions": ("The same for Completions", CompletionsBody),
    "POST /inspect/responses": ("The same for Responses", ResponsesBody),
    "POST /inspect/messages": ("The same for Messages", MessagesBody),
    "GET /v1/usage": ("Tokens by key, model and hour",),
    "GET /v1/recordings": ("List the recorded requests",),
    "GET /v1/recordings/{id}": ("Retrieve a recorded request by any of its ids",),
    "DELETE /v1/recordings/{id}": ("Delete the recordings with this id",),
    "GET /status": ("The models, the replicas, the caches and the latest failures",),
    "GET /health": ("Whether requests can be served",),
    **dict.fromkeys(("GET /ping", "POST /ping"), ("The same as /health",)),
    "GET /version": ("Baton's version",),
    "GET /metrics": ("The whole graph's metrics, for Prometheus",),
    "GET /openapi.json": ("This description",),
    "GET /": ("The inspector",),
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["type", "message"]}},
}


def _operation(key: str, summary: str, bodies: list[Any], can_stream: bool) -> dict[str, Any]:
    parameters = [(name, "path", "string") for name in re.findall(r"\{(\w+)\}", key)]
    parameters += [(name, "query", kind) for name, kind in _QUERIES.get(key, {}).items()]
    content: dict[str, Any] = {_TEXTS.get(key, "application/json"): {}} | (
        {"text/event-stream": {}} if can_stream else {}
    )
    operation: dict[str, Any] = {
        "summary": summary,
        "parameters": [
            {"name": n, "in": at, "required": at == "path", "schema": {"type": t}} for n, at, t in parameters
        ],
        "responses": {
            "200": {"description": "In the shape of the vendor's API, where there is one.", "content": content},
            "default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}},
        },
    }
    if bodies:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": {"anyOf": bodies}}}}
    return operation | ({"security": []} if key in ("GET /", "GET /health", "GET /ping", "POST /ping") else {})


@cache
def description() -> dict[str, Any]:
    classes = dict.fromkeys(body for _, *bodies in OPERATIONS.values() for body in bodies)
    references, schemas = models_json_schema(
        [(c, "validation") for c in classes], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for key, (summary, *bodies) in OPERATIONS.items():
        method, path = key.split()
        can_stream = "stream" in _QUERIES.get(key, ()) or any("stream" in body.model_fields for body in bodies)
        can_stream &= not path.startswith("/inspect")
        given = [references[body, "validation"] for body in bodies]
        paths.setdefault(path, {})[method.lower()] = _operation(key, summary, given, can_stream)
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve")},
        "paths": paths,
        "security": [{name: []} for name in keys],
        "components": {"schemas": schemas["$defs"], "securitySchemes": keys},
    }
