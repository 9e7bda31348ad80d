import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from deployments.contracts.errors import SettingsError
from deployments.model.config import ModelConfig
from serve_app import build_app
from serve_app.build.application import generate_deployment
from serve_app.settings.application import ModelSettings, read_settings
from serve_app.settings.store import shown
from tests.support.models import SMOL, load, smol_folder, variant


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"sorce": "x", "source": None}, "`models[0].sorce`. The nearest is `source`"),
        ({"engine": "sglang"}, "`models[0].engine` should be 'vllm'"),
        ({"family": "kimi"}, "kimi_k2"),
        ({"autoscaling": {"max_replica": 2}}, "`models[0].autoscaling.max_replica`. The nearest is `max_replicas`"),
        ({"autoscaling": {"min_replicas": 9}}, "in that order"),
        ({"autoscaling": {}, "replicas": 2}, "not both"),
        ({"adapters": {"a": "/"}}, "no LoRA adapter"),
        ({"replicas": 0}, "`models[0].replicas`"),
        ({"engine": "replay", "engine_args": {"stepms": 1}}, "`engine_args.stepms`. The nearest is `step_ms`"),
        ({"engine_args": {"max_model_len": "long"}}, "`engine_args.max_model_len`"),
        ({"engine": "replay", "engine_args": {"script": "absent.jsonl"}}, "absent.jsonl cannot be read"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"source": "./absent"}, "'./absent' does not exist"),
    ],
)
def test_a_wrong_setting_is_named(model, words):
    with pytest.raises(SettingsError) as raised:
        build_app({"models": [{"source": str(smol_folder())} | model]})
    assert words in str(raised.value)


def test_two_models_cannot_share_a_name():
    with pytest.raises(SettingsError, match="two models are named 'a'"):
        build_app({"models": [{"source": "a"}, {"source": "b", "name": "a"}]})


def test_an_alias_cannot_be_another_models_name():
    with pytest.raises(SettingsError, match="two models are named 'a'"):
        build_app({"models": [{"source": "a"}, {"source": "b", "aliases": "a"}]})


@pytest.mark.parametrize(
    ("given", "store"),
    [(False, "off"), ("postgres+asyncpg://db/baton", "postgresql://db/baton"), ("sqlite:////a.db", "sqlite:////a.db")],
)
def test_a_store_url(given, store):
    assert read_settings({"models": [{"source": "a"}], "store": given}).store == store


@pytest.mark.parametrize("store", ["mysql://me:hunter2@db/baton", "sqlite:///:memory:", "store.db"])
def test_a_wrong_store_url_is_not_quoted(store):
    with pytest.raises(SettingsError, match="`store`") as raised:
        read_settings({"models": [{"source": "a"}], "store": store})
    assert store not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["me:hush@db/b", "db/b?password=hush", "db/b?user=me@corp&password=hush", "me:hush?x@db/b", "me:a@hush@db"]
)
def test_a_password_is_never_shown(url):
    assert "hush" not in shown(f"postgresql://{url}")


def test_a_hub_id_is_pinned_to_a_commit():
    spec = load(SMOL).spec
    assert spec.source == spec.tokenizer
    assert len(spec.source.commit) == 40


def test_another_tokenizer_binds_the_stages(tmp_path):
    other = variant(tmp_path, tokenizer_config={"chat_template": "{{ 1 }}", "eos_token": "<file_sep>"})
    model = load(engine_args={"tokenizer": str(other), "max_model_len": "2K"})
    assert (model.templates, model.named_tokens["eos_token"]) == ({"default": "{{ 1 }}"}, "<file_sep>")
    assert model.spec.max_model_len == 2048


@pytest.mark.parametrize(
    ("config", "overrides", "length"),
    [
        ({"n_positions": 10}, {}, 10),
        ({"text_config": {"max_position_embeddings": 10}}, {"text_config": {"vocab_size": 5}}, 10),
        ({"max_position_embeddings": 10}, {"max_position_embeddings": 20}, 20),
        ({"max_position_embeddings": 10, "rope_scaling": {"type": "linear", "factor": 4}}, {}, 40),
        ({"max_position_embeddings": 10, "rope_scaling": {"type": "yarn", "factor": 4}}, {}, 10),
        ({}, {}, None),
    ],
)
def test_context_length(tmp_path, config, overrides, length):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ModelConfig(tmp_path, {"hf_overrides": overrides}).context_length() == length


@pytest.mark.parametrize(
    ("engine_args", "gpus", "bundles"),
    [
        ({}, 1, None),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "data_parallel_size": 2}, 12, None),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}, 0, [{"GPU": 1}] * 2),
    ],
)
def test_gpus_match_the_parallelism(engine_args, gpus, bundles):
    deployment = generate_deployment(
        replace(load().spec, engine="vllm", engine_args=engine_args), ModelSettings(source="m")
    )
    assert deployment.ray_actor_options["num_gpus"] == gpus
    assert deployment._replica_config.placement_group_bundles == bundles


@pytest.mark.parametrize(
    ("engine_args", "given", "memory", "bundles"),
    [
        ({"kv_offloading_size": None}, None, None, None),
        ({"kv_offloading_backend": "lmcache"}, None, None, None),
        ({"tensor_parallel_size": 2}, None, 3 * 2**30, None),
        ({"data_parallel_size": 2}, None, 6 * 2**30, None),
        ({}, 5, 5, None),
        ({"tensor_parallel_size": 3, "distributed_executor_backend": "ray"}, None, None, [2**30] * 3),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}, 5, 5, [5, None]),
    ],
)
def test_the_host_tier_is_reserved_unless_the_memory_is_given(engine_args, given, memory, bundles):
    deployment = generate_deployment(
        replace(load().spec, engine="vllm", engine_args={"kv_offloading_size": 3} | engine_args),
        ModelSettings(source="m", actor_options={"memory": given}),
    )
    placed = deployment._replica_config.placement_group_bundles
    assert deployment.ray_actor_options.get("memory") == memory
    assert (placed and [bundle.get("memory") for bundle in placed]) == bundles


def test_the_cpu_stages_import_no_engine():
    code = (
        "import sys, serve_app; serve_app.build_app({'models': [{'source': sys.argv[1]}]});"
        "print(*{'torch', 'transformers', 'vllm'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, smol_folder()], text=True) == "\n"
