"""Decides from a model's own files whether it is shown images."""

import logging

from msgspec.structs import replace

from deployments.contracts.model import ModelSpec
from deployments.generate.engines import ENGINES, engine_arguments
from deployments.model.loading import Model
from deployments.preprocess.capabilities import load_template, shows_images
from deployments.vision import PROCESSORS, load_processor, processor_options

logger = logging.getLogger("ray.serve")


def with_vision(model: Model) -> ModelSpec:
    """The model's spec, which names its image processor if it has one that can be used."""
    arguments, config = engine_arguments(model.spec), model.config.root
    if not config.get("vision_config") or arguments.language_model_only or not arguments.max_images:
        return model.spec
    spec = replace(model.spec, vision=PROCESSORS.get(config.get("model_type", "")), max_images=arguments.max_images)
    if problem := _problem(model.with_spec(spec)):
        logger.warning("%s has a vision tower, but will read only text, because %s.", spec.name, problem)
        return model.spec
    return spec


def _problem(model: Model) -> str | None:
    if model.spec.vision is None:
        return f"Baton has no image processor for the type {model.config.root.get('model_type')!r}"
    if model.spec.vision not in (ENGINES[model.spec.engine].image_processors or PROCESSORS.values()):
        return f"the {model.spec.engine} engine does not run this kind of tower"
    if processor_options(model) is None:
        return "it has no preprocessor_config.json"
    processor = load_processor(model)
    assert processor
    if (token := processor.image_token) not in model.tokenizer.added:
        return f"its vocabulary lacks the token {token}"
    if "default" not in model.templates or not shows_images(*load_template(model, "default"), token, "user"):
        return f"its chat template does not write {token} for an image"
    return None
