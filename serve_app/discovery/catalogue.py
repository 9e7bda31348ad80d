"""The models that a request can name."""

import logging
from fnmatch import fnmatchcase

import msgspec
from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest, ModelNotFound
from deployments.contracts.model import ModelSpec, Task
from deployments.contracts.prompt import LoadedAdapter

logger = logging.getLogger("ray.serve")


class Catalogue:
    def __init__(self, own: list[ModelSpec]) -> None:
        self._own = own
        self.loaded_adapters: dict[str, LoadedAdapter] = {}
        """Those that were added at run time, by name."""
        self._externals: list[ModelSpec] | None = None
        self.set_externals([])

    def set_externals(self, externals: list[ModelSpec]) -> None:
        """Set the models that are Serve applications of their own. If two models have one name, the first keeps it."""
        if externals == self._externals:
            return
        self._externals = externals
        self._index()

    def set_adapters(self, adapters: dict[str, LoadedAdapter]) -> None:
        if adapters != self.loaded_adapters:
            self.loaded_adapters = adapters
            self._index()

    def _index(self) -> None:
        externals = self._externals or []
        self.models: dict[str, ModelSpec] = {}
        """The models by name. A LoRA adapter is listed as a copy of its base model under the adapter's name."""
        self.bases: dict[str, ModelSpec] = {}
        """For each of those names, the model whose replicas serve it."""
        for spec in self._own + externals:
            loaded = [name for name, adapter in self.loaded_adapters.items() if adapter.base == spec.name]
            for name in (spec.name, *spec.adapters, *loaded):
                if self.bases.setdefault(name, spec) is spec:
                    self.models[name] = spec if name == spec.name else replace(spec, name=name, aliases=())
                else:
                    logger.error("The name %r of the application %r is taken.", name, spec.application)
        aliases = [(alias, spec) for spec in self.models.values() for alias in spec.aliases]
        self.names = dict(self.models)
        """The same models, by their names and then by their aliases."""
        for alias, spec in aliases:
            if "*" not in alias:
                self.names.setdefault(alias, spec)
        self._encoded_specs = {(spec.application, spec.name): msgspec.msgpack.encode(spec) for spec in externals}
        self._patterns = [(alias, spec) for alias, spec in aliases if "*" in alias]

    def find(self, name: str | None, task: Task | None = None) -> ModelSpec:
        """While only one model is served, or only one for the task, a request need not name it."""
        if name in self.names:
            return self.names[name]
        able = [] if name else [spec for spec in self.models.values() if spec.task == (task or "generate")]
        if not name and 1 in (len(able), len(self.models)):
            return (able or list(self.models.values()))[0]
        served = ", ".join(map(repr, self.models)) or "no model"
        if not name:
            raise InvalidRequest(f"`model` is required, since this server has {served}.", "model")
        for pattern, spec in self._patterns:
            if fnmatchcase(name, pattern):
                return spec
        raise ModelNotFound(f"The model {name[:200]!r} does not exist. This server has {served}.", "model")

    def known_as(self, name: str) -> str:
        """The name under which Preprocess and Postprocess have the model's tokenizer."""
        return self.loaded_adapters[name].base if name in self.loaded_adapters else name

    def external_spec(self, name: str) -> bytes | None:
        """What a call for an external model must carry, since Preprocess and Postprocess were started without it."""
        if (base := self.bases.get(name)) is None:
            raise ModelNotFound(f"The model {name!r} is no longer served.", "model")
        return self._encoded_specs.get((base.application, base.name))
