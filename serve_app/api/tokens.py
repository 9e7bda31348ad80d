"""The bodies of `/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Any

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Input
from serve_app.api.chat.reader import ConversationFields
from serve_app.api.common.unsupported import refuse_unsupported
from serve_app.http.body import validated
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient


class _TokenizeFields(Lenient):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(_TokenizeFields):
    prompt: str
    add_special_tokens: bool = True

    def input(self) -> Input:
        return self.prompt


class TokenizeChat(_TokenizeFields, ConversationFields):
    def input(self) -> Input:
        return self.conversation()


class DetokenizeBody(Lenient):
    model: str | None = None
    tokens: list[int]
    return_pieces: bool = False


def read_tokenize(data: dict[str, Any], settings: Settings) -> TokenizeText | TokenizeChat:
    refuse_unsupported(data, {"chat_template": ()})
    if data.get("messages") is not None:
        return validated(TokenizeChat, data, settings)
    if data.get("prompt") is None:
        raise InvalidRequest("`prompt` or `messages` is required.", "prompt")
    return validated(TokenizeText, data)
