"""The setting `hooks`, which names the operator's own steps."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from serve_app.settings.validation import Lenient


class Hook(Lenient):
    model_config = ConfigDict(extra="forbid")

    import_path: str = Field(pattern=r"^[\w.]+:[\w.]+$")
    args: dict[str, Any] = Field(default_factory=dict)
    timeout_s: float = Field(default=10, gt=0, le=600)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"import_path": given} if isinstance(given, str) else given


class AfterHook(Hook):
    hold_calls: bool = True


_OneOrMore = BeforeValidator(lambda given: given if isinstance(given, list) else [given])


class HookSettings(Lenient):
    model_config = ConfigDict(extra="forbid")

    authenticate: Hook | None = None
    before_model: Annotated[list[Hook], _OneOrMore] = Field(default_factory=list)
    after_model: Annotated[list[AfterHook], _OneOrMore] = Field(default_factory=list)

    def by_place(self) -> Iterator[tuple[str, Hook]]:
        """Each hook with its path in the setting."""
        if self.authenticate:
            yield "authenticate", self.authenticate
        for kind in ("before_model", "after_model"):
            yield from ((f"{kind}[{index}]", hook) for index, hook in enumerate(getattr(self, kind)))
