"""Generation that a client asks for without wanting a reply: a summary of a conversation, or a warm prefix cache."""

from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from deployments.contracts.errors import BatonError, ContextOverflow
from deployments.contracts.events import Event, Finish, Usage
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Constraints, Conversation, Decoding, Message, Output, Request, Truncation
from deployments.postprocess.parsed import gather
from serve_app.pipeline.client import Pipeline
from serve_app.tools.text import excerpt

MAX_SUMMARY_TOKENS = 8192
_MAX_QUOTED_CHARACTERS = 8000
_INSTRUCTIONS = """\
The conversation is about to be replaced by a summary. Write that summary now, and call no tool. Whoever goes on with \
the work will know nothing else, so state what the user wants and has ruled out, what has been done and found, the \
exact names, paths and values that are still needed, and what remains to do."""


class Summary(NamedTuple):
    text: str
    prompt: Prompt
    usage: Usage


def summary_text(summary: str) -> str:
    """What the model reads in place of the messages that a summary stands for."""
    return f"The conversation so far was replaced by this summary. Go on from there.\n\n{summary}"


def conversation_of(request: Request) -> Conversation:
    [conversation] = request.inputs
    assert isinstance(conversation, Conversation)
    return conversation


async def needs_summary(pipeline: Pipeline, request: Request, threshold: int) -> bool:
    """Whether the prompt has reached the threshold, or has left too little of the window to go on without one."""
    if not any(message.role == "assistant" for message in conversation_of(request).messages):
        return False  # There is nothing to sum up but the question.
    try:
        length = (await pipeline.prepare(replace(request, truncation=None))).sequences[0].prompt_length
    except ContextOverflow:
        return True
    return length >= min(threshold, pipeline.model(request.model).max_model_len * 7 // 8)


async def _generate(pipeline: Pipeline, prompt: Prompt, has_output: bool = True) -> tuple[list[Event], Finish]:
    events: list[Event] = []
    async with pipeline.reply(prompt, has_output=has_output) as reply:
        while (batches := await reply.take()) is not None:
            events += (event for batch in batches for event in batch.events)
    finish = events[-1]
    assert isinstance(finish, Finish)
    return events, finish


async def warm(pipeline: Pipeline, prompt: Prompt) -> Usage:
    """Has an engine read the prompt. It cannot do so without generating a token, which is thrown away."""
    short = replace(
        prompt,
        sequences=[replace(prompt.sequences[0], max_tokens=1)],
        decoding=replace(prompt.decoding, min_tokens=0, logprobs=None),
    )
    usage = (await _generate(pipeline, short, has_output=False))[1].usage
    return Usage(usage.prompt_tokens, usage.cached_tokens)


async def summarize(pipeline: Pipeline, request: Request, instructions: str | None = None) -> Summary:
    """Has the model sum up the request's conversation. Its prompt extends the last turn's, and so is mostly cached."""
    conversation = conversation_of(request)
    last, limit = conversation.messages[-1], min(MAX_SUMMARY_TOKENS, pipeline.model(request.model).max_model_len // 8)
    # After a result, a user's message would make some templates drop the reasoning, and with it the cached prefix.
    asking = Message("system" if last.role == "tool" else "user", (instructions or "").strip() or _INSTRUCTIONS)
    asked = replace(
        request,
        inputs=[replace(conversation, messages=[*conversation.messages, asking], ending="new_turn", format=None)],
        max_tokens=limit,
        decoding=Decoding(priority=request.decoding.priority, cache_salt=request.decoding.cache_salt),
        output=Output(),
        constraints=Constraints(tool_choice="none"),
        truncation=None,
    )
    prompt = None
    with suppress(ContextOverflow):
        prompt = await pipeline.prepare(asked)
    if prompt is None or prompt.sequences[0].max_tokens < limit // 4:
        prompt = await pipeline.prepare(replace(asked, truncation=Truncation(None, "turns")))
    budget = Constraints(tool_choice="none", reasoning_budget=prompt.sequences[0].max_tokens // 2)
    events, finish = await _generate(pipeline, replace(prompt, constraints=budget))
    if not (text := (gather(events, finish.reason).content or "").strip()):
        raise BatonError("The model wrote no summary, so the conversation was not compacted.")
    if last.role == "user":  # It has no answer yet, so its own words matter.
        text += f"\n\nThe user's latest message:\n{excerpt(last.content, _MAX_QUOTED_CHARACTERS)}"
    return Summary(text, prompt, finish.usage)
