"""The state of a response's tool loop, in which the model and the server's tools take turns.

The state follows from the plan and the steps alone, and nothing here does I/O, so a take-over can replay it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.events import Batch, Ending, Event
from deployments.contracts.media import new_media
from deployments.contracts.request import Constraints, Conversation, Message, Request
from deployments.postprocess.parsed import gather
from serve_app.tools.pages import Pages
from serve_app.tools.records import ApprovedCall, Listing, LoopPlan, ResultWithImages, ToolResult, ToolSource
from serve_app.tools.targets import PYTHON, ServerTool, server_tools_of
from serve_app.tools.text import excerpt

Disposition = Literal["run", "ask", "ignore", "client"]

_IGNORED = "Error: this call was not run."
_LAST = "\n\n[No more calls to this server's tools are possible. Answer with what you have.]"


@dataclass
class LoopCall:
    """A call that the model made.

    Its disposition says what happens to it: the server runs it, asks for approval, ignores it, or leaves it to the
    client.
    """

    id: str
    disposition: Disposition
    target: ServerTool | None = None
    arguments: str = ""
    approved: ApprovedCall | None = None
    is_over_limit: bool = False
    """An approved call that exceeds `max_tool_calls` is not run, but still gets an output item."""
    result: ToolResult | None = None


@dataclass
class Round:
    """One reply of the model, with the calls in it."""

    calls: list[LoopCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    is_generated: bool = False
    is_started: bool = False
    is_last: bool = False
    """Whether the limit on calls or rounds had been reached when the round began."""


class ToolLoop:
    def __init__(self, plan: LoopPlan) -> None:
        [conversation] = plan.request.inputs
        assert isinstance(conversation, Conversation)
        self.sources = {source.label: source for source in plan.sources}
        self.pages = Pages()
        self.ending: Ending | None = None
        self.rounds = 0
        """How many rounds have ended with results for the model."""
        self._plan = plan
        self._conversation = conversation
        self._messages = list(conversation.messages)
        self._results: list[int] = []
        self._targets: dict[str, ServerTool] = {}
        self._calls_left = plan.limits.calls
        self._tokens_left = plan.request.max_tokens
        self._find_targets()
        self.round = Round(is_generated=bool(plan.approved))
        for message in self._messages:
            if message.role == "tool" and message.name != PYTHON:
                self.pages.add(message.content)

    @property
    def unlisted(self) -> list[ToolSource]:
        return [source for source in self.sources.values() if source.tools is None]

    @property
    def waiting(self) -> list[int]:
        """The indexes of the round's calls that the server runs and that have no result yet."""
        return [index for index, call in enumerate(self.round.calls) if call.disposition == "run" and not call.result]

    def add_listing(self, listing: Listing) -> None:
        self.sources[listing.label] = replace(self.sources[listing.label], tools=listing.tools)
        self._find_targets()

    def begin_call(self, call_id: str, name: str) -> LoopCall:
        disposition: Disposition = "client"
        if target := self._targets.get(name):
            is_refused = self.round.is_last or name not in self._callable() or not self._take_call()
            disposition = "ignore" if is_refused else "ask" if target.source.needs_approval(target.listed) else "run"
        self.round.calls.append(LoopCall(call_id, disposition, target))
        return self.round.calls[-1]

    def add_batch(self, batch: Batch) -> None:
        """Records a batch. `begin_call` must have been called for each call that begins in it."""
        self.round.events += batch.events
        if not (finish := batch.finish):
            return
        if self._tokens_left is not None:
            self._tokens_left -= finish.usage.output_tokens
        turn = gather(self.round.events, finish.reason)
        self._messages.append(Message("assistant", turn.content or "", None, turn.reasoning, turn.tool_calls))
        for call, written in zip(self.round.calls, turn.tool_calls, strict=True):
            call.arguments = written.arguments
        self.round.is_generated = True
        if finish.reason != "tool_calls":
            self.ending = finish.reason
        elif not self.waiting:
            self._end_round()

    def start(self) -> None:
        self.round.is_started = True
        for approved in self._plan.approved if not self.rounds else ():
            is_over = not self._take_call()
            found = (
                t for t in self._targets.values() if (t.source.label, t.listed.name) == (approved.label, approved.name)
            )
            self.round.calls.append(
                LoopCall(approved.id, "run", next(found, None), approved.arguments, approved, is_over)
            )

    def add_result(self, result: ToolResult) -> None:
        call = self.round.calls[result.call]
        call.result = result
        if call.target and not call.target.code_key:
            self.pages.add(result.text)
        if not self.waiting:
            self._end_round()

    def request(self, max_characters: int | None = None) -> Request:
        """Returns the request for the next round. `max_characters` shortens this response's results further."""
        first, messages = self._plan.request, list(self._messages)
        for index in self._results if max_characters else ():
            messages[index] = _reworded(messages[index], lambda text: excerpt(text, max_characters or 0))
        if self.round.is_last:
            messages[self._results[-1]] = _reworded(messages[self._results[-1]], lambda text: text + _LAST)
        tools = self._conversation.tools + [target.tool for target in self._targets.values()]
        least = min(first.decoding.min_tokens, self._tokens_left or first.decoding.min_tokens)
        return replace(
            first,
            inputs=[replace(self._conversation, messages=messages, tools=tools)],
            max_tokens=self._tokens_left,
            decoding=replace(first.decoding, min_tokens=least),
            constraints=self._constraints(),
        )

    def _find_targets(self) -> None:
        self._targets = {}
        own = {tool.name for tool in self._conversation.tools}
        for target in (target for source in self.sources.values() for target in server_tools_of(source)):
            while target.tool.name in own or target.tool.name in self._targets:
                target.tool.name += "_"
            self._targets[target.tool.name] = target

    def _picked(self) -> list[str]:
        return [
            name
            for name, target in self._targets.items()
            if any(p.label == target.source.label and p.name in (None, target.listed.name) for p in self._plan.picks)
        ]

    def _callable(self) -> list[str]:
        constraints = self._plan.request.constraints
        if constraints.tool_choice == "none":
            return []
        if constraints.allowed_tools is None or (self.rounds and constraints.tool_choice == "named"):
            return [tool.name for tool in self._conversation.tools] + list(self._targets)
        return constraints.allowed_tools + self._picked()

    def _constraints(self) -> Constraints:
        """Returns the next round's constraints. A forced `tool_choice` applies to the first round only.

        Once the server's tools are used up they are disallowed but stay declared, so that the prompt's prefix stays
        cached.
        """
        constraints, names = self._plan.request.constraints, self._callable()
        if self.round.is_last:
            names = [name for name in names if name not in self._targets]
        if not constraints.must_call or self.rounds:
            return replace(
                constraints, tool_choice="none" if constraints.tool_choice == "none" else "auto", allowed_tools=names
            )
        if not names and not self.unlisted and not self._plan.approved:
            raise InvalidRequest(
                "`tool_choice` asks for a tool that its server did not list, or it is down.", "tool_choice"
            )
        return replace(
            constraints, tool_choice=constraints.tool_choice if len(names) == 1 else "required", allowed_tools=names
        )

    def _take_call(self) -> bool:
        if self._calls_left == 0:
            return False
        self._calls_left = self._calls_left and self._calls_left - 1
        return True

    def _end_round(self) -> None:
        if any(call.disposition in ("client", "ask") for call in self.round.calls):
            self.ending = "tool_calls"
        elif self.round.is_last or self._tokens_left == 0:
            self.ending = "stop" if self.round.is_last else "length"
        else:
            for call in self.round.calls:
                self._tell(call)
            self.rounds += 1
            self.round = Round(is_last=self._calls_left == 0 or self.rounds >= self._plan.limits.rounds)

    def _tell(self, call: LoopCall) -> None:
        result, messages = call.result, self._messages
        text = text_for_model(result.text, result.failure is not None) if result else _IGNORED
        if call.approved:
            index = next(index for index, message in enumerate(messages) if message.tool_call_id == call.id)
            messages[index] = replace(messages[index], content=text)
        else:
            assert call.target is not None
            index = len(messages)
            messages.append(Message("tool", text, call.target.tool.name, tool_call_id=call.id))
        if isinstance(result, ResultWithImages):
            messages[index] = messages[index].with_parts([text, *(new_media("image", file) for file in result.images)])
        self._results.append(index)


def _reworded(result: Message, change: Callable[[str], str]) -> Message:
    text, *images = result.parts or [result.content]
    return result.with_parts([change(str(text)), *images])


def text_for_model(text: str, has_failed: bool) -> str:
    """A result as the model reads it."""
    return f"Error: {text}" if has_failed and "error" not in text[:40].lower() else text
