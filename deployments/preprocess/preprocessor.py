"""Turns a request into a prompt for one model, and answers the other questions that need its tokenizer."""

import pkgutil
from array import array
from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from deployments.contracts.errors import ContextOverflow, InvalidRequest
from deployments.contracts.media import PromptImage, marked_ids
from deployments.contracts.prompt import Affinity, Prompt, Sequence, Tokenized
from deployments.contracts.request import Conversation, Input, Message, Request, media_of
from deployments.contracts.token_ids import pack_ids
from deployments.model.loading import Model
from deployments.preprocess.chat import ChatRenderer
from deployments.preprocess.conversations import ConversationEncoder, EncodedInput, Renderer
from deployments.preprocess.media.placing import cut, expanded, with_marks
from deployments.preprocess.media.reader import MediaReader
from deployments.preprocess.schemas import check_schemas
from deployments.preprocess.turns import newest_that_fit
from deployments.routing.block_hashes import hash_blocks, hash_text
from deployments.runtime.deadline import check_deadline

MAX_TOKENIZED = 2**20
MAX_BAD_SEQUENCES, MAX_BAD_TOKENS = 128, 1024
"""These are vLLM's limits."""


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
        self.media = MediaReader(model)
        self._sampling = model.config.sampling()

    def prepare(self, request: Request) -> Prompt:
        decoding = request.decoding
        self._check_ids(decoding.stop_token_ids, "stop_token_ids")
        self._check_ids(decoding.logit_bias, "logit_bias")
        self._check_ids(decoding.allowed_token_ids or (), "allowed_token_ids")
        if decoding.bad_words:
            decoding = replace(decoding, bad_words=None, bad_token_ids=self._bad_token_ids(decoding.bad_words))
        sequences: list[Sequence] = []
        first = request.inputs[0]
        conversation = first if isinstance(first, Conversation) else Conversation(messages=[])
        check_schemas(request.constraints, conversation.tools)
        hash_seed = hash_text(request.model, decoding.cache_salt)  # An engine shares no prefix between these.
        for item in request.inputs:
            check_deadline()
            encoded = self._truncate(item, self._encode(item, request.add_special_tokens, hash_seed), request)
            token_ids, images = encoded.token_ids, list(encoded.images)
            max_tokens = self._max_tokens(
                token_ids, request, "messages" if isinstance(item, Conversation) else "prompt"
            )
            if not sequences:
                block_hashes = encoded.block_hashes or hash_blocks(marked_ids(token_ids, images), hash_seed)
                past_calls = encoded.past_calls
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
            images=images,
            pixels=self.media.unsent_pixels(images),
        )

    def render(self, conversation: Conversation) -> str:
        return self._chat.render(self._with_marks(conversation)[0])

    def tokenize(self, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        """Return the ids that generation would see, even if they exceed the context window."""
        encoded = self._encode(item, add_special_tokens, hash_text(self._model.spec.name, None))
        if (count := len(encoded.token_ids)) > (limit := max(MAX_TOKENIZED, self._model.spec.max_model_len)):
            raise ContextOverflow(f"prompt is too long: {count} tokens > {limit} maximum, even to be counted")
        token_ids, spelling = encoded.token_ids.tolist(), self._model.tokenizer.spelling
        spelled = [spelling(token_id) for token_id in token_ids] if spellings else None
        return Tokenized(token_ids, spelled, list(encoded.images))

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

    def _bad_token_ids(self, words: list[str]) -> list[list[int]]:
        """Each word at the start of a text and after a space. A space that is a token of its own needs no entry."""
        found = []
        for word in words:
            bare, spaced = (self._model.tokenizer.encode(space + word.lstrip()) for space in ("", " "))
            if not bare:
                raise InvalidRequest("`bad_words` has an entry without a token.", "bad_words")
            found += [bare] if spaced[-len(bare) :] == bare else [bare, spaced]
        if len(found) > MAX_BAD_SEQUENCES or sum(map(len, found)) > MAX_BAD_TOKENS:
            raise InvalidRequest(
                f"`bad_words` can have {MAX_BAD_TOKENS} tokens, with and without a space.", "bad_words"
            )
        return found

    def _encode(self, item: Input, add_special_tokens: bool, hash_seed: int) -> EncodedInput:
        if isinstance(item, list):
            self._check_ids(item, "prompt")
            return EncodedInput(array("i", item))
        tokenizer = self._model.tokenizer
        if isinstance(item, str):
            # A client that sends plain text has applied a template itself, so the markers that it spells become tokens.
            encoded, images = EncodedInput(array("i", pack_ids(tokenizer.encode(item)))), list[PromptImage]()
        else:
            item, images = self._with_marks(item)
            encoded = self._conversations.encode(item, hash_seed)
        if add_special_tokens:
            token_ids = array("i", tokenizer.with_special_tokens(encoded.token_ids.tolist()))
            encoded = encoded._replace(token_ids=token_ids, block_hashes=None)
        return self._with_images(encoded, images)

    def _with_marks(self, conversation: Conversation) -> tuple[Conversation, list[PromptImage]]:
        if not any(message.parts for message in conversation.messages):
            return conversation, []
        messages = self._chat.in_order(conversation) if isinstance(self._chat, ChatRenderer) else conversation.messages
        messages, images = with_marks(messages, self.media.read(media_of(messages)), self._model.spec.max_images)
        return replace(conversation, messages=messages), images

    def _with_images(self, encoded: EncodedInput, images: list[PromptImage]) -> EncodedInput:
        if not images:
            return encoded
        assert self.media.processor
        placeholder = self._model.tokenizer.added[self.media.processor.image_token]
        token_ids, images = expanded(encoded.token_ids, placeholder, images, self.media.token_ids)
        return encoded._replace(token_ids=token_ids, images=images, block_hashes=None)

    def _truncate(self, item: Input, encoded: EncodedInput, request: Request) -> EncodedInput:
        if (truncation := request.truncation) is None:
            return encoded
        if truncation.side == "turns":
            assert isinstance(item, Conversation)
            return self._without_old_turns(item, encoded, request.max_tokens)
        keep = truncation.tokens or max(1, self._model.spec.max_model_len - (request.max_tokens or 1))
        start = max(len(encoded.token_ids) - keep, 0) if truncation.side == "left" else 0
        token_ids, images = cut(encoded.token_ids, encoded.images, start, start + keep)
        return encoded._replace(token_ids=token_ids, images=images, block_hashes=None)

    def _without_old_turns(
        self, conversation: Conversation, whole: EncodedInput, max_tokens: int | None
    ) -> EncodedInput:
        window = self._model.spec.max_model_len
        room = window - min(max_tokens or window // 8, window // 2)

        def encode(messages: list[Message]) -> EncodedInput:
            marked, images = self._with_marks(replace(conversation, messages=messages))
            token_ids = self._chat.encode(marked)[0]
            return self._with_images(whole._replace(token_ids=token_ids, images=(), block_hashes=None), images)

        if len(whole.token_ids) <= room:
            return whole
        return encode(newest_that_fit(conversation.messages, lambda messages: len(encode(messages).token_ids) <= room))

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
