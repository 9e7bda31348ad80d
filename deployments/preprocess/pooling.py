"""Tokenizes texts for a model that embeds, and pairs for one that ranks, as sentence-transformers does."""

from tokenizers import Encoding

from deployments.contracts.errors import ContextOverflow, InvalidRequest, SettingsError
from deployments.contracts.prompt import Prompt, Sequence, Tokenized
from deployments.contracts.request import Conversation, Input, Request
from deployments.contracts.token_ids import pack_ids
from deployments.model.hf_tokenizer import HFTokenizer
from deployments.model.loading import Model
from deployments.preprocess.preprocessor import Preprocessor
from deployments.runtime.deadline import check_deadline

_CHARACTERS_PER_TOKEN = 100
"""Of a text that is longer than this for each token of the window, the rest is not even read."""


def _fitted(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths of a pair in this room. The longer text is cut first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


class PoolingPreprocessor(Preprocessor):
    def __init__(self, model: Model) -> None:
        if not isinstance(model.tokenizer, HFTokenizer):
            raise SettingsError(f"{model.spec.source.path!r} needs a tokenizer.json.")
        assert model.spec.pooling
        self._model = model
        self._backend = model.tokenizer.backend
        self._lower_case = model.spec.pooling.lower_case

    def prepare(self, request: Request) -> Prompt:
        window, truncation = self._model.spec.max_model_len, request.truncation
        limit = min(truncation.tokens or window, window) if truncation else window
        queries = [self._encoded(query, request.query_limit) for query in request.queries or ()]
        sequences = []
        for index, item in enumerate(request.inputs):
            check_deadline()
            if isinstance(item, Conversation):
                raise InvalidRequest("This model takes texts, and no messages.")
            if queries and isinstance(item, str):
                token_ids, second = self._pair(queries[index % len(queries)], item, limit, request)
            else:
                token_ids, second = self._single(item, limit, request, f"input[{index}]"), None
            sequences.append(
                Sequence(choice=index, packed_prompt=pack_ids(token_ids), max_tokens=1, second_text=second)
            )
        return Prompt(model=request.model, sequences=sequences, decoding=request.decoding)

    def tokenize(self, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        if isinstance(item, Conversation):
            raise InvalidRequest("This model has no chat template. Send a `prompt`.", "messages")
        return super().tokenize(item, add_special_tokens, spellings)

    def _encoded(self, text: str, limit: int | None, side: str = "right") -> Encoding:
        most = self._model.spec.max_model_len * _CHARACTERS_PER_TOKEN
        text = text[-most:] if side == "left" else text[:most]
        [encoding] = self._backend.encode_batch_fast(
            [text.lower() if self._lower_case else text], add_special_tokens=False
        )
        return _cut(encoding, limit, side) if limit else encoding

    def _single(self, item: str | list[int], limit: int, request: Request, param: str) -> list[int]:
        side = request.truncation.side if request.truncation else "right"
        if isinstance(item, list):
            self._check_ids(item, "input")
            token_ids = item if not request.truncation else item[-limit:] if side == "left" else item[:limit]
        else:
            room = limit - self._backend.num_special_tokens_to_add(False) * request.add_special_tokens
            encoding = self._encoded(item, max(room, 1) if request.truncation else None, side)
            token_ids = self._backend.post_process(encoding, None, request.add_special_tokens).ids
        is_unread = isinstance(item, str) and len(item) > limit * _CHARACTERS_PER_TOKEN
        if not request.truncation and (len(token_ids) > limit or is_unread):
            advice = "Split it, or set `truncate_prompt_tokens` to -1"
            raise ContextOverflow(f"`{param}` is longer than the model's {limit} tokens. {advice}.", param)
        if not token_ids:
            raise InvalidRequest(f"`{param}` is empty.", param)
        return token_ids

    def _pair(
        self, query: Encoding, text: str, limit: int, request: Request
    ) -> tuple[list[int], tuple[int, int] | None]:
        document = self._encoded(text, request.input_limit)
        room = max(limit - self._backend.num_special_tokens_to_add(True), 2)
        lengths = _fitted(len(query), len(document), room)
        pair = self._backend.post_process(_cut(query, lengths[0]), _cut(document, lengths[1]), True)
        if not (types := pair.type_ids):
            raise InvalidRequest("A query and its document are both empty.")
        return pair.ids, (start := types.index(1), start + types.count(1)) if 1 in types else None


def _cut(encoding: Encoding, length: int, side: str = "right") -> Encoding:
    """Truncating alone would keep the rest, which `post_process` then pairs piece by piece with the other text's."""
    if len(encoding) <= length:
        return encoding
    cut = Encoding.merge([encoding])
    for limit in (length + 1, length):
        cut.truncate(limit, direction=side)
    return cut
