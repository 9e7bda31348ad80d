"""Decides how a model writes reasoning and tool calls, from its own files. It runs once, when a graph is built.

The candidates come in a fixed order, and the first that passes `proof.py` is used.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.model import RecognisedBy
from deployments.families import FAMILIES, candidates
from deployments.families.base import Family, Reasoning
from deployments.families.description import describe
from deployments.families.plain import FAMILY as PLAIN
from deployments.model.files import small_files
from deployments.model.loading import Model, load_model
from deployments.model.tokenizer import TokenizerConfig
from deployments.preprocess.capabilities import TemplateCapabilities, load_template
from serve_app.recognition.derivation import Derivation
from serve_app.recognition.efforts import find_thinking
from serve_app.recognition.proof import find_problem
from serve_app.recognition.response_template import read_response_template
from serve_app.recognition.turns import Turns, Unreadable

_MISFITS = (Unreadable, InvalidRequest, ValueError, IndexError)
"""A template may write anything, and what it writes must not keep its model from starting."""
_ASKED_FOR = "Tools are declared in the system text instead, in the Hermes form."


@dataclass(frozen=True)
class Recognised:
    model: Model
    """Its spec has the family, how it was found, and any problem."""
    is_proven: bool = True
    """False if a reply may be misread, or if the model was trained on calls that Baton cannot read."""
    sources: dict[str, str] = field(default_factory=dict)
    """Where each field of a derived family came from."""
    rejected: dict[str, str] = field(default_factory=dict)
    """Why each earlier candidate was passed over."""


class _Recognition:
    def __init__(self, model: Model, built_in: list[Family]) -> None:
        self._model = load_model(replace(model.spec, thinking=find_thinking(model)), model)
        self._built_in = built_in

    def _with(self, family: Family, source: RecognisedBy, problem: str | None = None) -> Model:
        description = None if FAMILIES.get(family.name) == family else describe(family)
        spec = replace(self._model.spec, family=family.name, description=description)
        return load_model(replace(spec, recognised_by=source, format_problem=problem), self._model)

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation(self._with(PLAIN, "chat_template"))

    @cached_property
    def _capabilities(self) -> TemplateCapabilities:
        return load_template(self._model, "tool_use" if "tool_use" in self._model.templates else "default")[1]

    def _problem(self, model: Model) -> str | None:
        reasoning: Reasoning | None = None
        if not (model.library or self._model.library):
            with suppress(*_MISFITS):
                reasoning = self._derivation.reasoning
        return find_problem(model, reasoning)

    def named(self) -> Recognised:
        """The operator's choice is used even if it fails the proof."""
        family = self._model.family
        problem = self._problem(self._model) if self._has_template else None
        problem = problem and f"The family {family.name} does not fit: {problem}."
        spec = replace(self._model.spec, recognised_by="setting", format_problem=problem)
        return Recognised(load_model(spec, self._model), is_proven=problem is None)

    @property
    def _has_template(self) -> bool:
        return self._model.is_rendered_by_library or bool(self._model.templates.keys() & {"default", "tool_use"})

    def _candidates(self) -> Iterator[tuple[str, RecognisedBy, Callable[[], Family]]]:
        for family in self._built_in:
            yield f"the built-in family {family.name}", "built_in", partial(self._asked_for, family)
        if self._model.library:
            return
        if template := TokenizerConfig(small_files(self._model.spec.tokenizer)).values.get("response_template"):
            yield "the response_template", "response_template", lambda: self._from_response_template(template)
        if self._capabilities.arguments is not None:
            yield "the family derived from the chat template", "chat_template", lambda: self._derivation.family()

    def _asked_for(self, family: Family) -> Family:
        """A template that never writes calls back proves nothing. If it asks for calls, it must name their marker."""
        if not self._model.is_rendered_by_library and self._capabilities.tools and self._capabilities.arguments is None:
            trigger = family.calls.trigger
            if trigger is None or trigger not in Turns(self._model).prompt:
                raise Unreadable("the template's prompt does not ask for its calls")
        return family

    def _from_response_template(self, template: object) -> Family:
        calls, reasoning = read_response_template(template, self._model.tokenizer.added)
        family = self._derivation.with_calls("derived", calls, reasoning)
        fields = ("calls", "reasoning") if reasoning else ("calls",)
        self._derivation.sources |= dict.fromkeys(fields, "the response_template in tokenizer_config.json")
        return family

    def found(self) -> Recognised:
        if not self._has_template:  # A base model takes only plain prompts, which are not parsed.
            return Recognised(self._with([*self._built_in, PLAIN][0], "built_in"))
        rejected: dict[str, str] = {}
        for title, source, make in self._candidates():
            try:
                problem = self._problem(model := self._with(make(), source))
            except _MISFITS as error:
                problem = str(error)
            if problem is None:
                sources = {} if source == "built_in" else self._derivation.sources
                return Recognised(model, sources=sources, rejected=rejected)
            rejected[title] = problem
        return self._fallback(rejected)

    def _fallback(self, rejected: dict[str, str]) -> Recognised:
        if self._model.library:  # No other family has its vocabulary.
            return self.named()
        try:
            family, sources = self._derivation.fallback(), self._derivation.sources
            self._with(family, "fallback")
        except _MISFITS:
            family, sources = PLAIN, {}
        knows_tools = self._capabilities.tools or self._capabilities.arguments is not None
        if rejected:
            title, reason = [*rejected.items()][-1]
            problem = f"No format fits its tool calls. The last that was tried is {title}: {reason}. {_ASKED_FOR}"
        else:
            problem = f"Its chat template shows no tool calls. {_ASKED_FOR}"
        if fault := self._problem(self._with(family, "fallback")):
            problem += f" That fails too: {fault}."
        return Recognised(self._with(family, "fallback", problem), not (knows_tools or fault), sources, rejected)


def recognise(model: Model, is_named: bool, use_built_in: bool = True) -> Recognised:
    """`model` has the family that the operator named, or else any whose tokenizer can be loaded."""
    built_in = candidates(model.template_text, model.config.root.get("model_type")) if use_built_in else []
    recognition = _Recognition(model, built_in)
    return recognition.named() if is_named else recognition.found()
