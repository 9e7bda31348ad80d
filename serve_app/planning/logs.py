"""Reads the conversations in Ingress's request log."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

import msgspec

from deployments.contracts.errors import SettingsError
from serve_app.planning.traffic import Exchange, Trace
from serve_app.telemetry.request_log import Line

MAX_REQUESTS = 500_000
"""Further requests are not read."""


class _JsonRecord(msgspec.Struct):
    """A line of a replica whose `logging_config` has the JSON encoding."""

    message: str | None = None
    """None in the file of `request_log`, whose lines are the requests themselves."""


def _requests(files: Iterable[Path]) -> Iterator[Line]:
    for file in files:
        try:
            with file.open(encoding="utf-8-sig", errors="replace") as texts:
                for text in texts:
                    with suppress(msgspec.DecodeError):  # A log has other lines too, and its last may be cut off.
                        message = msgspec.json.decode(text, type=_JsonRecord).message if text[0] == "{" else text
                        own = text if message is None else "{" + message.partition("request {")[2]
                        line = msgspec.json.decode(own, type=Line)
                        line.prompt_ids = line.output_ids = []
                        yield line
        except OSError as error:
            raise SettingsError(f"The log {str(file)!r} cannot be read: {error.strerror}.") from None


def _exchange(line: Line, pause_s: float) -> Exchange:
    return Exchange(line.prompt_tokens, min(line.shared_tokens, line.prompt_tokens), line.output_tokens, pause_s)


def _pause_s(last: Line, line: Line) -> float:
    return max(line.at - last.at - (last.ms or 0) / 1000, 0)


def logged_conversations(files: Iterable[Path], model: str | None) -> list[Trace]:
    """The pauses leave out the server's time, so a log of an overloaded server gives the same traffic."""
    served = (
        line for line in _requests(files) if min(line.prompt_tokens, line.output_tokens) > 0 and line.conversation
    )
    lines = list(islice((line for line in served if model in (None, line.model)), MAX_REQUESTS))
    if not lines:
        which = f"for the model {model!r} " if model else ""
        raise SettingsError(
            f"The log has no served request {which}that names its `conversation`. "
            "Those are in the logs of Ingress, for a model on vLLM whose `max_hold_s` is not 0."
        )
    if len(models := sorted({line.model for line in lines})) > 1:
        raise SettingsError(f"The log has several models. Choose one with --model: {', '.join(models)}.")
    conversations = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.at):
        conversations[line.replica, line.conversation].append(line)
    later = [
        [_exchange(line, _pause_s(last, line)) for last, line in pairwise(each)] for each in conversations.values()
    ]
    usual_pause_s = statistics.median([exchange.pause_s for rest in later for exchange in rest] or [0])
    return [
        [_exchange(each[0], usual_pause_s), *rest] for each, rest in zip(conversations.values(), later, strict=True)
    ]
