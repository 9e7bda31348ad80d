"""Log-probabilities belong to the answer's text here, while a reply has one for every token."""

from typing import Any

from deployments.contracts.events import Candidate, TokenLogprob


def _token(token: Candidate) -> dict[str, Any]:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.data)}


class PendingLogprobs:
    """The tokens whose text has not come yet. Scored replies come one token to a batch."""

    def __init__(self) -> None:
        self.tokens: list[TokenLogprob] = []

    def claim(self, text: str) -> list[dict[str, Any]]:
        """The latest tokens that spell the text. Those before them were markers."""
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
