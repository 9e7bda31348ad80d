"""The models that a request can name."""

import logging
from fnmatch import fnmatchcase

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest, ModelNotFound
from deployments.contracts.model import ModelSpec

logger = logging.getLogger("ray.serve")


class Catalogue:
    def __init__(self, own: list[ModelSpec]) -> None:
        self._own = own
        self._externals: list[ModelSpec] | None = None
        self.set_externals([])

    def set_externals(self, externals: list[ModelSpec]) -> None:
        """The models that are applications of their own. A name stays with the first that has it."""
        if externals == self._externals:
            return
        self._externals = externals
        self.models: dict[str, ModelSpec] = {}
        """By their own names. An adapter is a copy of its model under another."""
        self.bases: dict[str, ModelSpec] = {}
        """The model that serves each of those."""
        for spec in self._own + externals:
            for name in (spec.name, *spec.adapters):
                if self.bases.setdefault(name, spec) is spec:
                    self.models[name] = spec if name == spec.name else replace(spec, name=name, aliases=())
                else:
                    logger.error("The name %r of the application %r is taken.", name, spec.application)
        aliases = [(alias, spec) for spec in self.models.values() for alias in spec.aliases]
        self.names = dict(self.models)
        """Then their aliases."""
        for alias, spec in aliases:
            if "*" not in alias:
                self.names.setdefault(alias, spec)
        self._patterns = [(alias, spec) for alias, spec in aliases if "*" in alias]

    def find(self, name: str | None) -> ModelSpec:
        """While only one model is served, a request need not name it."""
        if name in self.names:
            return self.names[name]
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(map(repr, self.models)) or "no model"
        if not name:
            raise InvalidRequest(f"`model` is required, since this server has {served}.", "model")
        for pattern, spec in self._patterns:
            if fnmatchcase(name, pattern):
                return spec
        raise ModelNotFound(f"The model {name[:200]!r} does not exist. This server has {served}.", "model")

    def external(self, name: str) -> ModelSpec | None:
        """What the shared stages must be told with a call for this model."""
        if (base := self.bases.get(name)) is None:
            raise ModelNotFound(f"The model {name!r} is no longer served.", "model")
        return base if base.application else None
