"""`/v1/models`, in one shape that OpenAI's SDKs, Anthropic's and Codex all read."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.model import ModelSpec
from deployments.families import FAMILIES
from serve_app.discovery.status import ClusterStatus
from serve_app.http.replies import Json
from serve_app.pipeline.client import Pipeline

_CODEX_INSTRUCTIONS = """\
You are a coding agent that works in the user's terminal and repository.

Read the code before you change it, keep to its conventions, and change only what the task needs. Go on until the task \
is done, check your work with the project's tests where you can, and end with a short account of what you did and what \
you did not.

Edit files with the `apply_patch` tool. Its `input` is a patch like this one, with paths relative to the working folder:

*** Begin Patch
*** Update File: src/app.py
@@ def greet():
-    print("Hi")
+    print("Hello")
*** Add File: notes.txt
+Every line of a new file begins with a plus.
*** Delete File: old.txt
*** End Patch
"""


def _modalities(spec: ModelSpec) -> list[str]:
    return ["text", "image"] if spec.vision else ["text"]


def _catalogue_entry(name: str, spec: ModelSpec, priority: int) -> dict[str, Any]:
    """Returns a model's entry in Codex's catalogue. Without one, Codex offers no `apply_patch` and never compacts."""
    family = FAMILIES.get(spec.family)
    efforts = spec.thinking.distinct if spec.thinking else family.reasoning_efforts if family else ()
    return {
        "slug": name,
        "display_name": name,
        "context_window": spec.max_model_len,
        "base_instructions": _CODEX_INSTRUCTIONS,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "visibility": "list",
        "supported_in_api": True,
        "priority": priority,
        "supported_reasoning_levels": [{"effort": effort, "description": f"{effort} effort"} for effort in efforts],
        "support_verbosity": False,
        "input_modalities": _modalities(spec),
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, spec.max_model_len // 4)},
    }


class ModelRoutes:
    def __init__(self, pipeline: Pipeline, cluster: ClusterStatus) -> None:
        self._pipeline = pipeline
        self._catalogue = pipeline.catalogue
        self._cluster = cluster
        self._started = datetime.now(UTC).replace(microsecond=0)

    def routes(self) -> list[BaseRoute]:
        return [Route("/v1/models", self.list_all), Route("/v1/models/{name:path}", self.retrieve)]

    async def list_all(self, http: Request) -> Response:
        await self._cluster.refresh()
        names = {name: spec for name, spec in self._catalogue.names.items() if self._pipeline.may_use(spec)}
        cards = [self._card(name, spec) for name, spec in names.items()]
        page = {"object": "list", "data": cards, "has_more": False}
        page |= {"first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
        if "client_version" in http.query_params:
            chatting = [named for named in names.items() if not named[1].pooling]
            page["models"] = [_catalogue_entry(*named, priority) for priority, named in enumerate(chatting, start=1)]
        return Json(page)

    async def retrieve(self, http: Request) -> Response:
        name = http.path_params["name"]
        await self._cluster.refresh()
        spec = self._pipeline.model(name, None)
        return Json(self._card(name or spec.name, spec))

    def _card(self, name: str, spec: ModelSpec) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "baton",
            "task": spec.task,
            "max_model_len": spec.max_model_len,
            "input_modalities": _modalities(spec),
            "state": self._cluster.states()[spec.name],
            "format": {"family": spec.family, "recognised_by": spec.recognised_by, "problem": spec.format_problem},
            "parent": base if (base := self._catalogue.bases[spec.name].name) != spec.name else None,
            "type": "model",
            "display_name": name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": spec.max_model_len,
        }
