"""Turns a request into a prompt for one model, and answers the other questions that need its tokenizer."""

import pkgutil
from array import array
from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from deployments.contracts.errors import ContextOverflow, InvalidRequest
from deployments.contracts.prompt import Affinity, Prompt, Sequence, Tokenized
from deployments.contracts.request import Conversation, Input, Message, Request
from deployments.model.loading import Model
from deployments.preprocess.chat import ChatRenderer
from deployments.preprocess.conversations import ConversationEncoder, EncodedInput, Renderer
from deployments.preprocess.schemas import check_schemas
from deployments.preprocess.turns import newest_that_fit
from deployments.routing.block_hashes import hash_blocks, hash_text
from deployments.runtime.deadline import check_deadline


def make_renderer(model: Model) -> Renderer:
    if model.library and model.is_rendered_by_library:
        renderer: Renderer = pkgutil.resolve_name(model.library.renderer)(model)
        return renderer
    return ChatRenderer(model)


class Preprocessor:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._chat = make_renderer(model)
        self._conversations = ConversationEncoder(self._chat)
        self._sampling = model.config.sampling()

    def prepare(self, request: Request) -> Prompt:
        decoding = request.decoding
        self._check_ids(decoding.stop_token_ids, "stop_token_ids")
        self._check_ids(decoding.logit_bias, "logit_bias")
        self._check_ids(decoding.allowed_token_ids or (), "allowed_token_ids")
        sequences: list[Sequence] = []
        first = request.inputs[0]
        conversation = first if isinstance(first, Conversation) else Conversation(messages=[])
        check_schemas(request.constraints, conversation.tools)
        hash_seed = hash_text(request.model, decoding.cache_salt)  # An engine shares no prefix between these.
        for item in request.inputs:
            check_deadline()
            encoded = self._encode(item, request.add_special_tokens, hash_seed)
            token_ids = self._truncate(item, encoded.token_ids, request)
            max_tokens = self._max_tokens(
                token_ids, request, "messages" if isinstance(item, Conversation) else "prompt"
            )
            if not sequences:
                known = encoded.block_hashes if token_ids is encoded.token_ids else None
                block_hashes, past_calls = known or hash_blocks(token_ids, hash_seed), encoded.past_calls
            packed = token_ids.tobytes()
            for copy in range(request.n):
                seed = None if request.seed is None else (request.seed + copy) % 2**63
                sequences.append(
                    Sequence(choice=len(sequences), packed_prompt=packed, max_tokens=max_tokens, seed=seed)
                )
        sampling = replace(self._sampling, **request.sampling)
        if sampling.top_p == 0:  # The APIs allow it, and it keeps only the likeliest token. vLLM refuses it.
            sampling = replace(sampling, top_p=1.0, top_k=1)
        return Prompt(
            model=request.model,
            sequences=sequences,
            sampling=sampling,
            decoding=decoding,
            output=request.output,
            constraints=request.constraints,
            tools=[replace(tool, description="") for tool in conversation.tools],
            start=encoded.start,
            past_calls=past_calls,
            affinity=Affinity(block_hashes.tobytes(), hash_text(request.cache_key) if request.cache_key else None),
        )

    def render(self, conversation: Conversation) -> str:
        return self._chat.render(conversation)

    def tokenize(self, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        """Return the ids that generation would see, even if they exceed the context window."""
        token_ids = self._encode(item, add_special_tokens, hash_text(self._model.spec.name, None)).token_ids.tolist()
        return Tokenized(token_ids, list(map(self._model.tokenizer.spelling, token_ids)) if spellings else None)

    def detokenize(self, token_ids: list[int]) -> str:
        self._check_ids(token_ids, "tokens")
        return self._model.tokenizer.decode(token_ids)

    def pieces(self, token_ids: list[int]) -> list[tuple[str, bool]]:
        """Split the ids into runs of text and single control tokens. The flag is true for a control token."""
        self._check_ids(token_ids, "tokens")
        controls, pieces = self._model.control_spellings, []
        for is_control, run in groupby(token_ids, controls.__contains__):
            check_deadline()
            ids = list(run)
            texts = [controls[token] for token in ids] if is_control else [self._model.tokenizer.decode(ids)]
            pieces += [(text, is_control) for text in texts]
        return pieces

    def _encode(self, item: Input, add_special_tokens: bool, hash_seed: int) -> EncodedInput:
        if isinstance(item, list):
            self._check_ids(item, "prompt")
            return EncodedInput(array("i", item))
        tokenizer = self._model.tokenizer
        if isinstance(item, str):
            # A client that sends plain text has applied a template itself, so the markers that it spells become tokens.
            encoded = EncodedInput(array("i", tokenizer.encode(item)))
        else:
            encoded = self._conversations.encode(item, hash_seed)
        if not add_special_tokens:
            return encoded
        token_ids = array("i", tokenizer.with_special_tokens(encoded.token_ids.tolist()))
        return encoded._replace(token_ids=token_ids, block_hashes=None)

    def _truncate(self, item: Input, token_ids: "array[int]", request: Request) -> "array[int]":
        if (truncation := request.truncation) is None:
            return token_ids
        if truncation.side == "turns":
            assert isinstance(item, Conversation)
            return self._without_old_turns(item, token_ids, request.max_tokens)
        keep = truncation.tokens or max(1, self._model.spec.max_model_len - (request.max_tokens or 1))
        return token_ids[-keep:] if truncation.side == "left" else token_ids[:keep]

    def _without_old_turns(
        self, conversation: Conversation, token_ids: "array[int]", max_tokens: int | None
    ) -> "array[int]":
        window = self._model.spec.max_model_len
        room = window - min(max_tokens or window // 8, window // 2)

        def encode(messages: list[Message]) -> "array[int]":
            return self._chat.encode(replace(conversation, messages=messages))[0]

        if len(token_ids) <= room:
            return token_ids
        return encode(newest_that_fit(conversation.messages, lambda messages: len(encode(messages)) <= room))

    def _max_tokens(self, token_ids: "array[int]", request: Request, param: str) -> int:
        if not token_ids:
            raise InvalidRequest(f"`{param}` is empty: the model needs at least one token to continue.", param)
        window = self._model.spec.max_model_len
        room = window - len(token_ids)
        if room < 1:
            # Agents recognise this wording and compact their history. A reply needs room for one token.
            sizes = f"{len(token_ids)} tokens > {window if room else window - 1} maximum"
            raise ContextOverflow(f"prompt is too long: {sizes}; the input exceeds the context window", param)
        if request.max_tokens is not None:
            return min(request.max_tokens, room)
        return min(max(self._model.config.max_tokens() or room, request.decoding.min_tokens), room)

    def _check_ids(self, token_ids: Iterable[int], param: str) -> None:
        size = self._model.vocabulary_size
        if (wrong := next((token for token in token_ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(
                f"`{param}` holds the token id {wrong}, but the model's ids are 0 to {size - 1}.", param
            )
