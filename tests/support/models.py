"""The models that tests use."""

import json
import os
from functools import cache, lru_cache
from pathlib import Path

import pytest

from deployments.model.files import locate, small_files, weights
from serve_app.build.resolve import resolve
from serve_app.settings.application import ModelSettings

SMOL = os.environ.get("BATON_TEST_SMOL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
KIMI = "moonshotai--Kimi-K2.5"
GPT_OSS = "openai--gpt-oss-20b"
QWEN = "Qwen--Qwen3-30B-A3B"

REFERENCE_MODELS = Path(os.environ.get("BATON_TEST_MODELS") or Path(__file__).parents[3] / "shared" / "models")
"""Publishers' templates and vocabularies, which this repository may not hold."""


def has_reference(path):
    """Whether a file or folder of publishers' data exists. With `BATON_TEST_REFERENCE=required` it must."""
    if not path.exists() and os.environ.get("BATON_TEST_REFERENCE") == "required":
        pytest.fail(f"{path} is missing: see BATON_TEST_MODELS in docs/development.md")
    return path.exists()


def reference(name):
    if not has_reference(REFERENCE_MODELS / name):
        pytest.skip("needs publishers' model files: see BATON_TEST_MODELS in docs/development.md")
    return REFERENCE_MODELS / name


@cache
def smol_folder():
    return small_files(locate(SMOL, None))


def smol_weights():
    return weights(locate(SMOL, None))


def gpt_oss_in(folder):
    """It is known by its config alone, with no tokenizer or template file."""
    (folder / "config.json").write_text('{"model_type": "gpt_oss", "eos_token_id": 200002}')
    return folder


def load(source=None, engine="replay", **settings):
    """A model, SmolLM2 by default. Equal settings share one."""
    return _load(str(source or smol_folder()), engine, json.dumps(settings))


@lru_cache(maxsize=8)
def _load(source, engine, settings):
    return resolve(ModelSettings(source=source, **{"name": "m"} | json.loads(settings)), engine)


def variant(folder, base=None, **files):
    """Fill `folder` with links to a model's files. Each keyword replaces the JSON file of that name."""
    for file in (base or smol_folder()).iterdir():
        if file.stem not in files:
            (folder / file.name).symlink_to(file)
    for name, content in files.items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_script(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def fetch_for_clients():
    for source in (SMOL, MINI_LM, RANKER):
        weights(load(source, "transformers").spec.source)
