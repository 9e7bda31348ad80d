"""The routes for embeddings, reranking and scores."""

import base64
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import BatonError
from deployments.contracts.events import PooledBatch
from deployments.contracts.model import Pooling, Task
from serve_app.api.pooling.reader import EmbeddingsBody, RerankBody, ScoreBody, read_pooling
from serve_app.events import Fields, encode_json
from serve_app.http.body import read_body
from serve_app.http.paths import POOLING_APIS
from serve_app.http.replies import Json
from serve_app.pipeline.client import Pipeline
from serve_app.telemetry import request_log

Vectors = NDArray[np.float32]
Body = TypeVar("Body", EmbeddingsBody, RerankBody, ScoreBody)

_MAX_INLINE_VALUES = 20_000


def _embeddings(body: EmbeddingsBody, vectors: Vectors, pooling: Pooling) -> Fields:
    vectors = vectors[:, : body.dimensions]
    if body.use_activation and pooling.activation == "normalize":
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def encoded(vector: Vectors) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return msgspec.Raw(encode_json(vector.tolist()))  # One at a time, so that other threads get their turn.

    data = [{"object": "embedding", "index": index, "embedding": encoded(each)} for index, each in enumerate(vectors)]
    return {"object": "list", "created": int(time.time()), "data": data}


def _scores(body: RerankBody | ScoreBody, vectors: Vectors, pooling: Pooling) -> list[float]:
    is_squashed = body.use_activation and pooling.activation == "sigmoid"
    scores: list[float] = (np.exp(-np.logaddexp(0, -vectors[:, 0])) if is_squashed else vectors[:, 0]).tolist()
    return scores


def _ranking(body: RerankBody, vectors: Vectors, pooling: Pooling) -> Fields:
    best = sorted(enumerate(_scores(body, vectors, pooling)), key=lambda pair: -pair[1])[: body.top_n or None]
    results: list[Fields] = [{"index": index, "relevance_score": score} for index, score in best]
    for result in results if body.return_documents else ():
        result["document"] = {"text": body.documents[result["index"]]}
    return {"results": results}


def _score_list(body: ScoreBody, vectors: Vectors, pooling: Pooling) -> Fields:
    data = [{"object": "score", "index": n, "score": score} for n, score in enumerate(_scores(body, vectors, pooling))]
    return {"object": "list", "created": int(time.time()), "data": data}


async def _pool(
    pipeline: Pipeline,
    prefix: str,
    schema: type[Body],
    write: Callable[[Body, Vectors, Pooling], Fields],
    http: Request,
) -> Response:
    body = await read_body(http, partial(read_pooling, schema))
    task: Task = "embed" if isinstance(body, EmbeddingsBody) else "rank"
    spec = pipeline.model(body.model, task)
    pooling = spec.pooling
    assert pooling is not None
    head = {"id": request_log.note_id(f"{prefix}-{uuid.uuid4().hex}", is_reply=True), "model": spec.name}
    prompt = await pipeline.prepare(body.request(spec.name, pooling))
    found: dict[int, bytes] = {}
    async with pipeline.reply(prompt) as reply:
        while (batches := await reply.take()) is not None:
            found |= {batch.choice: batch.vector for batch in batches if isinstance(batch, PooledBatch)}
    tokens = sum(sequence.prompt_length for sequence in prompt.sequences)

    def respond() -> Response:
        vectors = np.frombuffer(b"".join(found[choice] for choice in range(len(found))), np.float32).reshape(
            len(found), -1
        )
        if not np.isfinite(vectors).all():
            raise BatonError("The model gave a value that is not a number. Its `dtype` may be too narrow.")
        return Json(head | write(body, vectors, pooling) | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}})

    return await pipeline.in_thread(respond) if len(found) * pooling.dimensions > _MAX_INLINE_VALUES else respond()


def pooling_routes(pipeline: Pipeline) -> list[BaseRoute]:
    endpoints = {
        "embeddings": partial(_pool, pipeline, "embd", EmbeddingsBody, _embeddings),
        "rerank": partial(_pool, pipeline, "rerank", RerankBody, _ranking),
        "score": partial(_pool, pipeline, "score", ScoreBody, _score_list),
    }
    return [Route(path, endpoints[api], methods=["POST"]) for path, api in POOLING_APIS.items()]
