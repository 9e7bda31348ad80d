"""Gives vLLM a prompt's images as finished tensors, and only those that its engine's process does not have."""

import asyncio
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.renderers import BaseRenderer

from deployments.contracts.media import PromptImage
from deployments.generate.engines.base import Job
from deployments.model.loading import Model
from deployments.vision import load_processor

_OTHER_NAMES = {"pixel_values": "images", "image_grid_thw": "grid_thws", "image_position_ids": "pixel_position_ids"}
"""What some of vLLM's models call the inputs that Transformers has these names for."""


class ImageInputs:
    def __init__(self, model: Model, renderer: BaseRenderer[Any]) -> None:
        processor = load_processor(model)
        assert processor
        self._processor = processor
        self._image_token = model.tokenizer.added[processor.image_token]
        self._renderer = renderer
        self._fields_of = renderer.get_mm_processor()._get_mm_fields_config
        self._config = renderer.model_config
        self._modality = "image" if "image" in renderer.get_mm_processor().info.supported_mm_limits else "vision_chunk"

    async def of(self, job: Job, has_data: bool = True) -> dict[str, Any]:
        """The multimodal fields of the job's prompt. Without `has_data` they serve only to validate it."""
        items: dict[str, MultiModalKwargsItem] = {}
        if has_data and (new := {image.key: image for image in job.images if not self._is_known(image.key)}):
            items = await asyncio.to_thread(
                lambda: {key: self.item(image, job.pixels[key]) for key, image in new.items()}
            )
        token_ids = np.asarray(job.token_ids())
        return {
            "type": "multimodal",
            "mm_kwargs": {self._modality: [items.get(image.key) for image in job.images]},
            "mm_hashes": {self._modality: [image.key for image in job.images]},
            "mm_placeholders": {self._modality: [self._placeholder(image, token_ids) for image in job.images]},
        }

    def mark_sent(self, job: Job, features: list[MultiModalFeatureSpec]) -> None:
        """Call it just before the request leaves, because this cache must change in the same order as the engine's."""
        cache = self._renderer.mm_processor_cache
        if cache:
            for image in job.images:
                cache.touch_sender_cache_item(image.key)
        for image, feature in zip(job.images, features, strict=True):
            is_known = self._is_known(image.key)
            if not is_known and feature.data is None:  # It was evicted since `of` looked.
                feature.data = self.item(image, job.pixels[image.key])
            if cache:
                new = None if is_known else feature.data
                feature.data = cache.get_and_update_item(None if new is None else (new, []), image.key)[0]

    def item(self, image: PromptImage, pixels: bytes) -> MultiModalKwargsItem:
        is_scaled_on_gpu = self._config.get_multimodal_config().mm_device_do_normalize
        inputs = self._processor.model_inputs(pixels, image.grid, normalize=not is_scaled_on_gpu)
        if "pixel_attention_mask" in inputs:  # Transformers has tiles by image, and vLLM all in one row with a count.
            inputs = {name: tiles[0] for name, tiles in inputs.items()}
            inputs["num_patches"] = np.array([len(inputs["pixel_values"])])
        tensors = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in inputs.items()}
        if not is_scaled_on_gpu:
            tensors["pixel_values"] = tensors["pixel_values"].to(self._config.dtype)
        features = BatchFeature(tensors | {_OTHER_NAMES[name]: tensors[name] for name in tensors.keys() & _OTHER_NAMES})
        return MultiModalKwargsItems.from_hf_inputs(features, self._fields_of(features, {}))[self._modality][0]

    def _is_known(self, key: str) -> bool:
        self._renderer._drain_mm_cache_invalidations()
        return (cache := self._renderer.mm_processor_cache) is not None and cache.is_cached_item(key)

    def _placeholder(self, image: PromptImage, token_ids: Any) -> PlaceholderRange:
        is_embedding = token_ids[image.offset : image.end] == self._image_token
        return PlaceholderRange(
            image.offset, image.length, None if is_embedding.all() else torch.from_numpy(is_embedding)
        )
