"""Runs the vision tower on a sequence's images, when its prefill reaches them. A cached prefix needs none of that."""

import math
from typing import Any

import torch

from deployments.contracts.media import PromptImage
from deployments.generate.engines.base import Job
from deployments.model.loading import Model
from deployments.vision import load_processor


class Tower:
    def __init__(self, network: Any, model: Model) -> None:
        processor = load_processor(model)
        assert processor
        self.network = network
        self.processor = processor
        self.image_token = model.tokenizer.added[processor.image_token]


class SequenceImages:
    def __init__(self, tower: Tower, job: Job) -> None:
        self._tower = tower
        self._job = job
        self._token_ids = torch.tensor(job.sequence.prompt_ids)
        self._current: tuple[str, dict[str, torch.Tensor], dict[int, torch.Tensor]] = ("", {}, {})
        """The key of the image that was read last, its inputs, and the embeddings of its tiles so far."""
        self._positions: torch.Tensor | None = None

    def fill(self, embeddings: torch.Tensor, start: int) -> None:
        """Overwrites the rows that stand for images. The first row is that of the token at `start`."""
        end = start + len(embeddings)
        for image in self._job.images:
            if image.offset < end and start < image.end:
                places = self._places(image)
                [wanted] = torch.nonzero((start <= places) & (places < end), as_tuple=True)
                if len(wanted):
                    rows = self._embeddings(image, int(wanted[0]), int(wanted[-1]) + 1, len(places))
                    embeddings[places[wanted] - start] = rows.to(embeddings.dtype)

    def positions(self, start: int, count: int) -> torch.Tensor | None:
        """Qwen gives each token a time, a row and a column. None for a model that simply counts its tokens."""
        if not hasattr(inner := self._tower.network.base_model, "get_rope_index"):
            return None
        if self._positions is None:
            types = torch.zeros_like(self._token_ids)
            types[torch.cat(list(map(self._places, self._job.images)))] = 1
            merge = inner.config.vision_config.spatial_merge_size
            grids = torch.tensor([[1, image.grid[0] * merge, image.grid[1] * merge] for image in self._job.images])
            self._positions, _ = inner.get_rope_index(
                self._token_ids[None], mm_token_type_ids=types[None], image_grid_thw=grids
            )
        assert self._positions is not None
        known = self._positions[..., start : start + count]
        beyond = torch.arange(start + known.shape[-1], start + count) - len(self._token_ids)
        return torch.cat([known, (beyond + self._positions.max() + 1).expand(3, 1, -1)], dim=-1)

    def _places(self, image: PromptImage) -> torch.Tensor:
        return torch.nonzero(self._token_ids[image.offset : image.end] == self._tower.image_token)[:, 0] + image.offset

    def _embeddings(self, image: PromptImage, first: int, end: int, total: int) -> torch.Tensor:
        """An image that has tiles is encoded a few at a time, so that it stalls no other reply for long."""
        if self._current[0] != image.key:
            arrays = self._tower.processor.model_inputs(self._job.pixels[image.key], image.grid)
            self._current = image.key, {name: torch.from_numpy(array) for name, array in arrays.items()}, {}
        _, inputs, encoded = self._current
        has_tiles = "pixel_attention_mask" in inputs
        size = total // inputs["pixel_values"].shape[1] if has_tiles else total
        tiles = range(first // size, math.ceil(end / size))
        for tile in tiles:
            if tile not in encoded:
                own = {name: each[:, tile : tile + 1] for name, each in inputs.items()} if has_tiles else inputs
                [encoded[tile]] = self._tower.network.base_model.get_image_features(**own).pooler_output
        if end == total:
            self._current = "", {}, {}
        return torch.cat([encoded[tile] for tile in tiles])[first - tiles[0] * size :][: end - first]
