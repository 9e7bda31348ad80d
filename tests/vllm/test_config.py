"""Baton and `vllm serve` build the engine's configuration from the same arguments. docs/vllm.md gives the reasons."""

import dataclasses

import pytest

from benchmarks.peers.servers import flags
from deployments.contracts.errors import SettingsError
from tests.support.models import load, smol_folder
from tests.support.server import ROOT

pytestmark = pytest.mark.vllm

DELIBERATE = {"scheduling_policy": "priority", "language_model_only": True}
BOTH_OFF = [("enable_lora", False, None), ("reasoning_parser_plugin", None, "")]
DRAWN_ANEW = {"instance_id"}


def leaves(value, path=""):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if not isinstance(value, dict) or not value:
        return {path: value}
    return {
        place: leaf for key, inner in value.items() for place, leaf in leaves(inner, f"{path}.{key}".strip(".")).items()
    }


def differences(ours, theirs):
    ours, theirs = leaves(ours), leaves(theirs)
    return {
        path: (ours.get(path), theirs.get(path))
        for path in (ours.keys() | theirs.keys()) - DRAWN_ANEW
        if ours.get(path) != theirs.get(path)
    }


def batons(given):
    from deployments.generate.engines.vllm.config import engine_args

    spec = load(engine="vllm", engine_args=given).spec
    return engine_args(spec, spec.tokenizer)


def servers(given):
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    options = parser.parse_args(["serve", str(smol_folder()), "--served-model-name", "m", *flags(given)])
    options.model = options.model_tag
    return AsyncEngineArgs.from_cli_args(options)


def configs(given):
    from vllm.usage.usage_lib import UsageContext

    from deployments.generate.engines.vllm.config import engine_config

    return engine_config(batons(given)), servers(given).create_engine_config(UsageContext.OPENAI_API_SERVER)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {
            "max_model_len": "4K",
            "max_num_batched_tokens": "3k",
            "kv_cache_memory_bytes": "2.5g",
            "enable_prefix_caching": False,
            "enable_lora": True,
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
            "structured_outputs_config": {"disable_any_whitespace": True, "backend": "xgrammar"},
            "hf_overrides": {"rms_norm_eps": 0.001},
            "override_generation_config": {"temperature": 0.3},
        },
    ],
    ids=["defaults", "tuned"],
)
def test_only_the_deliberate_differences_remain(given):
    assert differences(*configs(given)) == {"scheduler_config.policy": ("priority", "fcfs")}
    assert differences(*configs(given | DELIBERATE)) == {}


@pytest.mark.parametrize(("gpus", "more"), [(1, {}), (2, {"distributed_executor_backend": "mp"})])
def test_each_changed_default_is_documented(gpus, more):
    """Some show only in the configuration of a vision model, or on several GPUs."""
    given = {"max_model_len": 4096, "tensor_parallel_size": gpus, "tokenizer": str(smol_folder())}
    found = differences(batons(given), servers(given))
    changed = {name: ours for name, (ours, theirs) in found.items() if (name, ours, theirs) not in BOTH_OFF}
    assert changed == DELIBERATE | more
    assert [name for name in changed if f"`{name}`" not in (ROOT / "docs" / "vllm.md").read_text()] == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_num_seq": 4}, "The nearest is max_num_seqs"),
        ({"max_num_seqs": "many"}, "engine_args.max_num_seqs is not valid"),
        ({"compilation_config": {"mode": "fast"}}, "engine_args.compilation_config is not valid"),
    ],
)
def test_a_wrong_argument_is_named(given, message):
    with pytest.raises(SettingsError, match=message):
        batons(given)
