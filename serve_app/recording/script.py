"""A replay script made of a recording. The replay engine reads `when` and `token_ids`, and `baton replay` the rest."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from serve_app.recording.document import RecordedChoice, RecordedRound, Recording
from serve_app.runs.format_1 import StoredPrompt

_WHEN_CHARACTERS = 500


class ScriptLine(Struct):
    """One choice of one round."""

    when: str
    token_ids: Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]
    finish_reason: str | None
    model: dict[str, Any]
    settings: StoredPrompt
    api: str = ""
    request: Any = None
    """Only the first line has the request, which can be sent to a server that plays the script."""


def script_line(recording: Recording, played: RecordedRound, choice: RecordedChoice, prompt: str) -> ScriptLine:
    when = prompt[-_WHEN_CHARACTERS:].rpartition("\ufffd")[2]  # The engine compares bytes.
    line = ScriptLine(when, choice.output_ids, choice.finish_reason, played.model, played.settings, recording.api)
    if played is recording.rounds[0] and choice is played.choices[0]:
        line.request = recording.request
    return line
