"""Resolves a model's settings into a `ModelSpec`, deciding every default once so that all stages agree."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import EngineName, Location, ModelSpec
from deployments.families import candidates
from deployments.generate.engines import ENGINES
from deployments.model.config import ModelConfig
from deployments.model.files import locate, locate_adapter, small_files
from deployments.model.loading import Model, load_model
from deployments.model.pooling import read_pooling, trained_length
from deployments.model.templates import read_templates
from deployments.model.tokenizer import TokenizerConfig
from deployments.preprocess.pooling import PoolingPreprocessor
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.recognition import Recognised, recognise
from serve_app.recognition.vision import with_vision
from serve_app.settings.application import ModelSettings, checked

logger = logging.getLogger(__name__)

_FALLBACK_LENGTH = 8192
_MAX_WAITING_INPUTS = 16_384
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others.
_NO_LENGTH = 10**9  # Tokenizer configs write a huge number to mean that they know no limit.


def default_engine(has_gpu: bool) -> EngineName:
    if has_gpu and ENGINES["vllm"].is_installed:
        return "vllm"
    if has_gpu:
        logger.warning("There is a GPU, but the `vllm` extra is not installed, so the model runs on the CPU.")
    return "transformers"


def resolve(settings: ModelSettings, engine: EngineName) -> Model:
    """Load the model as the stages will, so that a fault shows at once and not in a replica's log."""
    recognised = examine(settings, engine)
    if isinstance(settings.family, dict) and not recognised.is_proven:
        raise SettingsError(f"The setting `family` is wrong. {recognised.model.spec.format_problem}")
    return recognised.model


def examine(settings: ModelSettings, engine: EngineName) -> Recognised:
    """Load the model, and say how its family was found."""
    info = ENGINES[engine]
    args = checked(info.arguments, settings.engine_args, under=("engine_args",))
    engine_args = args.model_dump(exclude_unset=True, exclude_none=True)

    adapters = {name: locate_adapter(source) for name, source in settings.adapters.items()}
    if adapters and not info.serves_adapters:
        able = " or ".join(name for name, other in ENGINES.items() if other.serves_adapters)
        raise SettingsError(f"The setting `adapters` needs the {able} engine, not {engine}.")
    if adapters:
        rank = max(rank for _, rank in adapters.values())
        fitting = next((size for size in _LORA_RANKS if size >= rank), rank)
        engine_args = {"enable_lora": True, "max_lora_rank": fitting, "max_loras": min(len(adapters), 4)} | engine_args

    source = tokenizer = locate(settings.source, args.revision)
    if args.tokenizer or args.tokenizer_revision:
        tokenizer = locate(args.tokenizer or settings.source, args.tokenizer_revision)
    config = ModelConfig(small_files(source), engine_args)
    if not config.root and info.uses_baton_weights:
        raise SettingsError(f"{settings.source!r} has no config.json.")
    tokenizer_folder = small_files(tokenizer)
    if pooling := read_pooling(source, config):
        lengths = (config.context_length(), trained_length(source) or _tokenizer_length(tokenizer_folder, _NO_LENGTH))
        length = args.max_model_len or min(filter(None, lengths))
        spec = _spec(settings, source, tokenizer, engine, engine_args, "plain", length)
        return _with_pooling(msgspec.structs.replace(spec, pooling=pooling), settings)
    template = _read_template(settings.chat_template) if settings.chat_template else None
    templates = template or "\n".join(read_templates(tokenizer_folder).values())
    likeliest = next((family.name for family in candidates(templates, config.root.get("model_type"))), "plain")
    description = settings.family if isinstance(settings.family, dict) else None

    family = description["name"] if description else str(settings.family or likeliest)
    length = args.max_model_len or config.context_length() or _tokenizer_length(tokenizer_folder, _FALLBACK_LENGTH)
    spec = _spec(settings, source, tokenizer, engine, engine_args, family, length)
    located = {name: location for name, (location, _) in adapters.items()}
    model = load_model(msgspec.structs.replace(spec, description=description, chat_template=template, adapters=located))
    recognised = recognise(model, is_named=settings.family is not None)
    recognised = replace(recognised, model=recognised.model.with_spec(with_vision(recognised.model)))
    Preprocessor(recognised.model)
    info.check_files(recognised.model)
    return recognised


def _spec(
    settings: ModelSettings,
    source: Location,
    tokenizer: Location,
    engine: EngineName,
    engine_args: dict[str, Any],
    family: str,
    length: int,
) -> ModelSpec:
    return ModelSpec(
        name=settings.served_name,
        aliases=tuple(settings.aliases),
        source=source,
        tokenizer=tokenizer,
        family=family,
        max_model_len=length,
        engine=engine,
        engine_args=engine_args,
        chat_template_kwargs=settings.chat_template_kwargs,
        trust_markers=settings.trust_markers,
        constrain_tools=settings.constrain_tools,
        max_waiting=settings.max_waiting,
        max_hold_s=settings.max_hold_s,
        stall_timeout_s=settings.stall_timeout_s,
        resume_timeout_s=settings.resume_timeout_s,
    )


def _with_pooling(spec: ModelSpec, settings: ModelSettings) -> Recognised:
    if not ENGINES[spec.engine].pools:
        raise SettingsError(f"{settings.source!r} does not generate, so the {spec.engine} engine cannot serve it.")
    if given := [name for name in ("family", "chat_template", "adapters") if getattr(settings, name)]:
        raise SettingsError(f"{settings.source!r} does not generate, so the setting `{given[0]}` does not apply to it.")
    if "max_waiting" not in settings.model_fields_set:
        spec = msgspec.structs.replace(spec, max_waiting=_MAX_WAITING_INPUTS)
    PoolingPreprocessor(model := load_model(spec))
    return Recognised(model)


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"The setting `chat_template` is neither Jinja nor a readable file: {error}") from None


def _tokenizer_length(folder: Path, fallback: int) -> int:
    length = TokenizerConfig(folder).values.get("model_max_length") or _NO_LENGTH
    return int(length) if length < _NO_LENGTH else fallback
