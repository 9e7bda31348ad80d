"""Matching log-probabilities to the answer's text.

A reply has one for every token, markers included, but the Responses API reports only those of the output text.
"""

from typing import Any

from deployments.contracts.events import Candidate, TokenLogprob


def _token(token: Candidate) -> dict[str, Any]:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.data)}


class PendingLogprobs:
    """The tokens whose text the parser has not released yet. A reply with log-probabilities has one token per batch."""

    def __init__(self) -> None:
        self.tokens: list[TokenLogprob] = []

    def claim(self, text: str) -> list[dict[str, Any]]:
        """Removes and returns the latest tokens that spell `text`. Earlier tokens were markers, and are discarded."""
        data = b"".join(entry.token.data for entry in self.tokens)
        # Whitespace that was held back may belong to a token that has been claimed.
        wanted = next((form for form in (text.encode(), text.lstrip().encode()) if form and form in data), data)
        start = data.rfind(wanted)
        claimed, position = [], 0
        for index, entry in enumerate(self.tokens):
            if position >= start + len(wanted):
                self.tokens = self.tokens[index:]
                break
            position += len(entry.token.data)
            if position > start:
                claimed.append(_token(entry.token) | {"top_logprobs": list(map(_token, entry.top))})
        else:
            self.tokens = []
        return claimed
