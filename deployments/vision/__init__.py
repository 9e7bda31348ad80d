"""How each vision family turns a picture into pixel values and tokens.

This module imports no processor, so a model without vision loads neither Pillow nor NumPy.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.model.files import read_object, small_files
from deployments.model.loading import Model

if TYPE_CHECKING:
    from deployments.vision.base import ImageProcessor

PROCESSORS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen"),
    "kimi_k25": "kimi",
    "gemma4": "gemma4",
    "mistral3": "pixtral",
    "idefics3": "idefics3",
}
"""The module of this package for each `model_type`."""


def processor_options(model: Model) -> dict[str, Any] | None:
    """What the model's processor files say, with the operator's overrides. None if it has no such file."""
    folder = small_files(model.spec.source)
    outer = read_object(folder / "processor_config.json")
    if not (own := outer.get("image_processor") or read_object(folder / "preprocessor_config.json")):
        return None
    merging = {"spatial_merge_size": model.config.root.get("spatial_merge_size")}
    layers = merging, own, own.get("media_proc_cfg") or {}, outer, model.spec.engine_args.get("mm_processor_kwargs", {})
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def load_processor(model: Model) -> "ImageProcessor | None":
    if model.spec.vision is None:
        return None
    kind: type[ImageProcessor] = pkgutil.resolve_name(f"{__name__}.{model.spec.vision}:Processor")
    try:
        return msgspec.convert(processor_options(model), kind)
    except msgspec.ValidationError as error:
        raise SettingsError(f"The settings of the model's image processor are not valid: {error}") from None
