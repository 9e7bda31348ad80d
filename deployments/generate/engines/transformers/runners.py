"""Model runners, which do one forward pass over the next tokens of several sequences."""

import logging
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from deployments.generate.engines.transformers.images import SequenceImages
from deployments.generate.engines.transformers.kv_cache import KeyValues, PrefixCache

logger = logging.getLogger("ray.serve")


@dataclass
class Chunk:
    """The tokens of one sequence that go into this pass."""

    state: Any
    token_ids: list[int]
    logits: int
    """For how many of the last tokens logits are wanted."""
    images: SequenceImages | None = None
    start: int = 0


def _inputs(model: PreTrainedModel, chunks: list[Chunk]) -> dict[str, torch.Tensor]:
    """The chunks end to end in one row."""
    token_ids = torch.tensor([[token_id for chunk in chunks for token_id in chunk.token_ids]])
    if not any(chunk.images for chunk in chunks):
        return {"input_ids": token_ids}
    embeddings = model.get_input_embeddings()(token_ids)
    for chunk, rows in zip(chunks, embeddings[0].split([len(chunk.token_ids) for chunk in chunks]), strict=True):
        if chunk.images:
            chunk.images.fill(rows, chunk.start)
    return {"inputs_embeds": embeddings}


class ModelRunner(Protocol):
    def begin(self, salt: str | None, reusable: list[int]) -> tuple[Any, int]:
        """A new sequence's state, and how many of the `reusable` tokens it already covers."""

    def forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        """Advance each state by its chunk, and return each chunk's logits."""

    def remember(self, salt: str | None, token_ids: list[int], state: Any) -> None:
        """Let later sequences reuse the state as it is now."""


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    chunks: list[Chunk] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for a packed row, in which the chunks stand end to end. Each chunk attends only to its own sequence."""
    if chunks is None:
        raise NotImplementedError("it does not pass options on to its attention")
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a bias, sinks or a cap")
    outputs = []
    sizes = [len(chunk.token_ids) for chunk in chunks]
    pieces = zip(chunks, sizes, query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    for chunk, size, queries, new_keys, new_values in pieces:
        keys, values = chunk.state.extend(module.layer_idx, new_keys, new_values)
        if sliding_window:
            keys, values = keys[:, :, -(sliding_window + size - 1) :], values[:, :, -(sliding_window + size - 1) :]
        mask = None
        if size > 1:
            past = keys.shape[2] - size
            mask = torch.ones(size, past + size, dtype=torch.bool).tril(past)
            if sliding_window:
                mask = mask.triu(past - sliding_window + 1)
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


class PackedRunner:
    """Runs all sequences in one pass without padding, so the weights are read once whatever their lengths."""

    def __init__(self, model: PreTrainedModel, max_cached_tokens: int) -> None:
        self._model = model
        self._cache = PrefixCache(max_cached_tokens)

    def begin(self, salt: str | None, reusable: list[int]) -> tuple[KeyValues, int]:
        state = self._cache.find(salt, reusable)
        return state, state.length

    def forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        positions: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            positions += range(chunk.state.length, chunk.state.length + len(chunk.token_ids))
            wanted += range(len(positions) - chunk.logits, len(positions))
        output = self._model(
            **_inputs(self._model, chunks),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(wanted, dtype=torch.long),
            use_cache=False,
            chunks=chunks,
        )
        for chunk in chunks:
            chunk.state.length += len(chunk.token_ids)
        return list(output.logits[0].float().split([chunk.logits for chunk in chunks]))

    def remember(self, salt: str | None, token_ids: list[int], state: KeyValues) -> None:
        self._cache.add(salt, token_ids, state.prefix(state.length))


class SerialRunner:
    """Runs one pass for each sequence, with the model's own cache. It is slower, but suits any architecture."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def begin(self, salt: str | None, reusable: list[int]) -> tuple[dict[str, Any], int]:
        return {}, 0

    def forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        logits = []
        for chunk in chunks:
            inputs = _inputs(self._model, [chunk])
            if chunk.images and (positions := chunk.images.positions(chunk.start, len(chunk.token_ids))) is not None:
                inputs["position_ids"] = positions
            output = self._model(**inputs, use_cache=True, **chunk.state)
            chunk.state["cache"] = output.cache
            logits.append(output.logits[0, len(chunk.token_ids) - chunk.logits :].float())
        return logits

    def remember(self, salt: str | None, token_ids: list[int], state: dict[str, Any]) -> None:
        pass


def choose_runner(model: PreTrainedModel, max_cached_tokens: int) -> ModelRunner:
    """Choose the packed runner if plain attention is the model's only link between positions, else the serial one."""
    original = model.config._attn_implementation
    try:
        layer_types, _ = get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
        if set(layer_types) - {"full_attention", "sliding_attention"}:
            raise NotImplementedError("it has layers other than plain attention")
        if not model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        if hasattr(model.base_model, "get_rope_index"):
            raise NotImplementedError("its positions have several dimensions")
        AttentionInterface.register("baton_packed", _attend)
        has_tower = hasattr(model.base_model, "get_image_features")
        model.set_attn_implementation({"text_config": "baton_packed"} if has_tower else "baton_packed")
        runner = PackedRunner(model, max_cached_tokens)
        with torch.inference_mode():
            runner.forward([Chunk(KeyValues(), [0, 0], 1)])
    except NotImplementedError as reason:
        logger.warning("This model's requests take turns instead of sharing a batch: %s.", reason)
        model.set_attn_implementation(original or "eager")
        return SerialRunner(model)
    return runner
