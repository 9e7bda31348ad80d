"""A retrieval service: a FastAPI deployment in front of Baton, which embeds, ranks and answers through one handle.

serve run examples.retrieval:build
curl localhost:8000/documents --json '["The ferry to Cork leaves at 9:15.", "The library closes at six."]'
curl localhost:8000/ask --json '{"question": "When does the ferry leave?"}'
"""

from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app import InvalidRequest, build_app

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
CANDIDATES = 10

api = FastAPI()


class Question(BaseModel):
    question: str


@api.exception_handler(InvalidRequest)
async def refuse(_: Request, error: InvalidRequest) -> JSONResponse:
    return JSONResponse({"error": error.message}, 400)


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Retrieval:
    """It keeps its documents in memory, so it has one replica. Each call goes to the only model for its task."""

    def __init__(self, baton: DeploymentHandle[Any]) -> None:
        self._baton: Any = baton
        self._documents: list[str] = []
        self._vectors: list[list[float]] = []

    @api.post("/documents")
    async def add(self, documents: list[str]) -> int:
        vectors = await self._embed(documents)
        self._documents += documents
        self._vectors += vectors
        return len(self._documents)

    @api.post("/ask")
    async def ask(self, body: Question) -> StreamingResponse:
        [wanted] = await self._embed([body.question])
        nearest = np.argsort(np.reshape(self._vectors, (-1, len(wanted))) @ wanted)[-CANDIDATES:]
        candidates = [self._documents[index] for index in nearest]
        ranking = await self._baton.rerank.remote({"query": body.question, "documents": candidates, "top_n": 1})
        source = ranking["results"][0]["document"]["text"]
        messages = [{"role": "user", "content": f"{source}\n\nAnswer from that text: {body.question}"}]
        chat = {"messages": messages, "temperature": 0, "max_tokens": 60, "stream": True}

        async def answer() -> AsyncIterator[str]:
            async for chunk in self._baton.options(stream=True).chat.remote(chat):
                yield chunk["choices"][0]["delta"].get("content") or ""

        return StreamingResponse(answer(), media_type="text/plain")

    async def _embed(self, texts: list[str]) -> list[list[float]]:
        reply = await self._baton.embeddings.remote({"input": texts})
        return [entry["embedding"] for entry in reply["data"]]


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are further settings for Baton."""
    baton = build_app({"models": [{"source": source} for source in MODELS], "http": False, "store": "off"} | args)
    app: serve.Application = Retrieval.bind(baton)  # type: ignore[attr-defined]
    return app
