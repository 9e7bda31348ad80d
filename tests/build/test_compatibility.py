"""The config files and Python names of commit ed78528 still work.

`earlier_release/` holds frozen copies from that commit: its `configs/`, the `serveConfigV2` of each of its manifests,
and the example family of its manual. Users have files like these, so never edit one to make a test pass.
"""

import inspect
import runpy
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from deployments.families import FAMILIES
from serve_app.cli.parse import Case
from tests.support.configs import build

FROZEN = Path(__file__).with_name("earlier_release")
CONFIGS = {
    "configs": "cpu gpt-oss gpt-oss-tools gpu kimi kimi-two-nodes multi-model",
    "k8s": "base gpt-oss kimi multi-model",
}
NAMES = {
    "serve_app": "build_app build_model",
    "serve_app.cli": "main",
    "serve_app.store.migrate": "FORMAT",
    "serve_app.tools.meta": "RESPONSE NEXT_CURSOR ALLOWED_DOMAINS ON_END",
    "deployments.generate.scaling": "engine_load",
    "deployments.families.base": "Family Reasoning THINK",
    "deployments.families.calls": "BareArguments Calls Envelope JsonArguments TaggedArguments id_in_name",
    "deployments.families.deepseek_v31": "FAMILY CALL CALL_END SEPARATOR",
    "deployments.families.glm45": "FAMILY",
    "deployments.families.hermes": "FAMILY",
    "deployments.families.qwen3": "FAMILY",
    "deployments.families.kimi_typescript": "tool_variables",
}
"""What the manual and the configs named, and what the family files imported."""
FAMILY_FIELDS = {
    "base:Family": "name clues model_types end_tokens turn_tokens call_tokens inner_tokens layout reasoning calls "
    "call_variants tool_variables property_orders",
    "base:Reasoning": "opener closer label",
    "calls:Calls": "opening after_name arguments closing section per_section separator ids id_marker aliases",
    "calls:Envelope": "key with_id",
    "calls:TaggedArguments": "style before_key after_key before_value after_value frame",
    "calls:BareArguments": "quote",
}
BENCHMARKS = "batching forced_calls front_end_cpu long_history parser_scaling peers.__main__ routing store_cost"


@pytest.mark.parametrize("file", [f"{folder}/{name}.yaml" for folder in CONFIGS for name in CONFIGS[folder].split()])
def test_an_earlier_config_builds(file):
    config = yaml.safe_load((FROZEN / file).read_text())
    assert len(build(config)) == len(config["applications"])


@pytest.mark.parametrize("module", NAMES)
def test_an_earlier_module_keeps_its_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(resolve_name(module), name)] == []


@pytest.mark.parametrize("name", FAMILY_FIELDS)
def test_a_family_can_set_the_earlier_fields_and_needs_no_others(name):
    parameters = inspect.signature(resolve_name(f"deployments.families.{name}")).parameters
    required = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    assert required <= set(FAMILY_FIELDS[name].split()) <= parameters.keys()


def test_the_earlier_benchmark_commands_exist():
    assert [name for name in BENCHMARKS.split() if not find_spec(f"benchmarks.{name}")] == []


def test_the_earlier_manuals_example_family_parses_its_sample(monkeypatch):
    module = runpy.run_path(str(FROZEN / "example_family.py"))
    monkeypatch.setitem(FAMILIES, "harbour", module["FAMILY"])
    sample = module["__doc__"].splitlines()[2]
    request = {"tools": [{"function": {"name": "f"}}]}
    parsed = Case(family="harbour", output=sample, request=request).parse([sample])
    assert parsed.reasoning == "THOUGHT"
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("f", '{"a": "x"}')]
