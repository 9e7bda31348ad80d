"""Turns the tokens of one choice into events, log-probabilities and usage."""

from msgspec.structs import replace

from deployments.contracts.events import Batch, Echo, Event, Finish, PooledBatch, TokenLogprob, Usage
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import FinishReason, PooledStep, Score, Step
from deployments.model.loading import Model
from deployments.postprocess.call_salt import CallSalt
from deployments.postprocess.detokenizer import Detokenizer
from deployments.postprocess.parser import Parser
from deployments.postprocess.parser.parts import ParsedCall


def spelled_in_stops(model: Model, prompt: Prompt) -> set[int]:
    """The control tokens that a stop string spells. They count as text, unless the parser needs them."""
    if not prompt.output.stop:
        return set()
    family, text, is_raw = model.family, "\0".join(prompt.output.stop), prompt.start == "raw"
    needed = () if is_raw else set(family.markers) - (set(family.turn_tokens) if family.layout == "inline" else set())
    return {token for spelling, token in model.control_tokens.items() if spelling in text and spelling not in needed}


class Choice:
    """The state of one choice. Its output depends only on the prompt and the tokens, so a reply can be resumed."""

    def __init__(self, model: Model, prompt: Prompt, sequence: Sequence, spelled: set[int] | None = None) -> None:
        """`spelled` is the result of `spelled_in_stops`, which is the same for all choices."""
        self._tokenizer = model.tokenizer
        self._prompt = prompt
        self._sequence = sequence
        self._min_tokens = prompt.decoding.min_tokens
        is_raw = prompt.start == "raw"
        self._controls = {} if is_raw else model.control_spellings
        skipped = model.tokenizer.special_ids if is_raw and prompt.output.skip_special_tokens else frozenset()
        if spelled := spelled_in_stops(model, prompt) if spelled is None else spelled:
            self._controls = {token: text for token, text in self._controls.items() if token not in spelled}
            skipped -= spelled
        self._detokenizer = Detokenizer(model.tokenizer, skipped)
        salt = CallSalt(sequence)
        self._add_to_salt = salt.add
        self._parser = Parser(model.family, prompt, model.control_tokens, salt.digest)
        self._usage = Usage(prompt_tokens=sequence.prompt_length)
        self._echo_due = prompt.shows_itself and not sequence.generated_ids
        self.ending: Finish | None = None
        self._token_ids: list[int] = []
        if sequence.generated_ids:
            # This is a resumed reply. Its earlier tokens restore the state, and their events have been delivered.
            self.feed(Step(sequence.choice, sequence.generated_ids))

    @property
    def calls(self) -> list[ParsedCall]:
        return self._parser.parts.calls

    def prompt_usage(self) -> Usage | None:
        """None for a resumed reply, whose caller has had it."""
        return None if self._sequence.generated_ids else Usage(self._usage.prompt_tokens, self._usage.cached_tokens)

    def so_far(self) -> Sequence:
        """The sequence with the tokens generated so far, from which another engine can resume it."""
        return replace(self._sequence, generated_ids=list(self._token_ids))

    def feed(self, step: Step) -> Batch:
        if self._token_ids and len(step.token_ids) == 1 and step.finish is None and step.scores is None:
            return self._feed_one(step)
        if not self._token_ids:  # After a resume, the engine would count this reply's own tokens as cached.
            self._usage.cached_tokens = min(step.cached_tokens, self._usage.prompt_tokens)
        self._token_ids += step.token_ids
        events: list[Event] = []
        if self._echo_due:
            self._echo_due = False
            events.append(self._echo(step.prompt_scores))
        logprobs: list[TokenLogprob] | None = None if step.scores is None else []
        token_ids, finish = step.token_ids, step.finish
        for index, token_id in enumerate(step.token_ids):
            if logprobs is not None and step.scores is not None:
                logprobs.append(self._detokenizer.describe(token_id, step.scores[index]))
            self._usage.output_tokens += 1
            if step.finish != "stop" or index < len(token_ids) - 1 or self._prompt.output.include_stop:
                self._parse(token_id)
            if self._parser.parts.stop is not None:
                token_ids, finish = token_ids[: index + 1], "stop"
                break
        if finish is None:
            return Batch(step.choice, token_ids, events + self._parser.take(), logprobs)
        self.ending = self._finish(finish, token_ids)
        return Batch(step.choice, token_ids, [*events, *self._parser.take(), self.ending], logprobs)

    def _feed_one(self, step: Step) -> Batch:
        """A fast path of `feed` for the usual step: one token in the middle of a reply, without log-probabilities."""
        self._token_ids += step.token_ids
        self._usage.output_tokens += 1
        self._parse(step.token_ids[0])
        if self._parser.parts.stop is None:
            return Batch(step.choice, step.token_ids, self._parser.take())
        self.ending = self._finish("stop", step.token_ids)
        return Batch(step.choice, step.token_ids, [*self._parser.take(), self.ending])

    def _parse(self, token_id: int) -> None:
        parser, parts = self._parser, self._parser.parts
        self._add_to_salt(token_id)
        parts.may_stop = self._usage.output_tokens >= self._min_tokens
        was_in_reasoning = parts.in_reasoning
        if (spelling := self._controls.get(token_id)) is None:
            parser.feed(self._detokenizer.feed(token_id))
        else:
            parser.feed(self._detokenizer.flush())
            parser.feed_token(spelling)
        self._usage.reasoning_tokens += was_in_reasoning or parts.in_reasoning

    def _finish(self, reason: FinishReason, token_ids: list[int]) -> Finish:
        self._parser.feed(self._detokenizer.flush())
        ending = self._parser.finish(reason)
        stop: str | int | None = self._parser.parts.stop
        if stop is None and reason == "stop" and token_ids[-1] in self._prompt.decoding.stop_token_ids:
            stop = token_ids[-1]
        return Finish(ending, stop, self._usage, unread_calls=self._parser.parts.unread_calls)

    def _echo(self, scores: list[Score] | None) -> Echo:
        token_ids = self._sequence.prompt_ids
        if scores is None:
            return Echo(self._tokenizer.decode(token_ids), None)
        detokenizer = Detokenizer(self._tokenizer)
        logprobs = []
        for token_id, score in zip(token_ids, [None, *scores], strict=True):
            logprobs.append(detokenizer.describe(token_id, score))
            detokenizer.feed(token_id)
        return Echo(self._tokenizer.decode(token_ids), logprobs)


class PooledChoice:
    """An input that is embedded or ranked. Its one step needs no decoding."""

    calls: list[ParsedCall] = []  # noqa: RUF012 (it stays empty)

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self.ending: Finish | None = None

    def prompt_usage(self) -> None:
        """Its only batch has the whole usage."""

    def so_far(self) -> Sequence:
        return self._sequence

    def feed(self, step: Step) -> Batch:
        assert isinstance(step, PooledStep)
        self.ending = Finish("stop", None, Usage(self._sequence.prompt_length, step.cached_tokens))
        return PooledBatch(step.choice, [], [self.ending], vector=step.vector)
