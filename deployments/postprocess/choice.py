"""One choice's way from tokens to events."""

from deployments.contracts.events import Batch, Echo, Event, Finish, PartDelta, PartEnd, PartStart, TokenLogprob, Usage
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import FinishReason, Score, Step
from deployments.model.loading import Model
from deployments.postprocess.decoder import Decoder
from deployments.postprocess.stop_strings import StopStrings


class Choice:
    """Synchronous, and a function of the prompt and the tokens alone."""

    def __init__(self, model: Model, prompt: Prompt, sequence: Sequence) -> None:
        self._tokenizer = model.tokenizer
        self._prompt = prompt
        self._sequence = sequence
        output = prompt.output
        self._decoder = Decoder(model.tokenizer, output.skip_special_tokens)
        self._stops = StopStrings(output.stop, output.include_stop) if output.stop else None
        self._usage = Usage(prompt_tokens=len(sequence.prompt_ids))
        self._echo_due = output.echo and not sequence.generated_ids
        self._in_text = False
        self.finished = False
        if sequence.generated_ids:
            # The events behind these tokens were delivered before.
            self.feed(Step(sequence.choice, sequence.generated_ids))

    def feed(self, step: Step) -> Batch:
        events: list[Event] = []
        if self._echo_due:
            self._echo_due = False
            events.append(self._echo(step.prompt_scores))
        if step.cached_tokens:
            self._usage.cached_tokens = min(step.cached_tokens, self._usage.prompt_tokens)
        logprobs: list[TokenLogprob] | None = None if step.scores is None else []
        text = ""
        for index, token_id in enumerate(step.token_ids):
            self._usage.output_tokens += 1
            if logprobs is not None and step.scores is not None:
                logprobs.append(self._decoder.describe(token_id, step.scores[index]))
            is_stop_token = step.finish == "stop" and index == len(step.token_ids) - 1
            if not is_stop_token or self._prompt.output.include_stop:
                text += self._release(self._decoder.feed(token_id))
            if self._stops is not None and self._stops.found is not None:
                self._finish(events, text, "stop", self._stops.found)
                return Batch(step.choice, step.token_ids[: index + 1], events, logprobs)
        if step.finish is None:
            self._write(events, text)
        else:
            text += (self._stops.flush() if self._stops else "") + self._decoder.flush()
            asked_for = step.finish == "stop" and step.token_ids[-1] in self._prompt.decoding.stop_token_ids
            self._finish(events, text, step.finish, step.token_ids[-1] if asked_for else None)
        return Batch(step.choice, step.token_ids, events, logprobs)

    def _release(self, text: str) -> str:
        if self._stops is None:
            return text
        return self._stops.feed(text, may_stop=self._usage.output_tokens >= self._prompt.decoding.min_tokens)

    def _write(self, events: list[Event], text: str) -> None:
        if text:
            if not self._in_text:
                self._in_text = True
                events.append(PartStart("text"))
            events.append(PartDelta(text))

    def _finish(self, events: list[Event], text: str, reason: FinishReason, stop: str | int | None) -> None:
        self._write(events, text)
        if self._in_text:
            events.append(PartEnd())
        events.append(Finish(reason, stop, self._usage))
        self.finished = True

    def _echo(self, scores: list[Score] | None) -> Echo:
        token_ids = self._sequence.prompt_ids
        if scores is None:
            return Echo(self._tokenizer.decode(token_ids), None)
        decoder = Decoder(self._tokenizer, skip_special_tokens=False)
        logprobs = []
        for token_id, score in zip(token_ids, [None, *scores], strict=True):
            logprobs.append(decoder.describe(token_id, score))
            decoder.feed(token_id)
        return Echo(self._tokenizer.decode(token_ids), logprobs)
