"""Renders an assistant's turn, and parses it back from its real tokens."""

from dataclasses import dataclass

from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Conversation, Message, Request, Tool
from deployments.contracts.steps import Step
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model
from deployments.postprocess.choice import Choice
from deployments.postprocess.parsed import Parsed, gather
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.recognition.turns import continuation

_QUESTION = Message("user", "When is high water?")


@dataclass(frozen=True)
class RoundTrip:
    prompt: Prompt
    token_ids: list[int]
    """The turn as the model would have generated it."""
    stops: bool
    """Whether a stop token ends it."""
    parsed: Parsed


def in_history(turn: Message, tools: list[Tool]) -> Conversation:
    """A conversation with the turn in the middle of a tool loop, where templates keep its reasoning."""
    results = [Message("tool", "11:40", tool_call_id=call.id) for call in turn.tool_calls]
    return Conversation(messages=[_QUESTION, turn, *results], tools=tools, reasoning_effort="medium")


def round_trip(model: Model, turn: Message, tools: list[Tool]) -> RoundTrip:
    preprocessor = Preprocessor(model)
    question = Conversation(messages=[_QUESTION], tools=tools, reasoning_effort="medium")
    prompt = preprocessor.prepare(Request(model=model.spec.name, inputs=[question]))
    asked = preprocessor.render(question).rpartition(_QUESTION.content)[2]
    answered = preprocessor.render(in_history(turn, tools)).partition(_QUESTION.content)[2]
    output, prompt.start = continuation(asked, answered, model.family.reasoning, prompt.start)
    token_ids = model.tokenizer.encode(output)
    end_ids = end_token_ids(model)
    end = next((place + 1 for place, token in enumerate(token_ids) if token in end_ids), None)
    choice = Choice(model, prompt, prompt.sequences[0])
    batch = choice.feed(Step(0, token_ids[:end], "stop" if end else "length"))
    assert choice.ending is not None
    return RoundTrip(prompt, token_ids[:end], end is not None, gather(batch.events, choice.ending.reason))
