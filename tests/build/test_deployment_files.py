"""The configs, manifests, dashboard and alert rules."""

import json
import re
from functools import cache

import pytest
import ray
import yaml
from jsonschema import Draft4Validator
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from deployments.contracts.errors import SettingsError
from serve_app.build.application import DRAIN_S
from serve_app.cli.launch import Launch
from serve_app.settings.environment import FAST_PATH
from tests.support import manifests
from tests.support.configs import build
from tests.support.local import LocalGraph
from tests.support.metrics import promtool
from tests.support.scripted import scripted_model
from tests.support.server import ROOT


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_each_config_has_the_fast_path_and_builds(file):
    config = yaml.safe_load(file.read_text())
    for holder in [config["controller_options"], *config["applications"]]:
        assert holder["runtime_env"]["env_vars"] == FAST_PATH
    build(config)


def test_a_key_that_serve_would_drop_is_refused():
    stage = {"name": "Ingress", "ray_actor_options": {"num_gpu": 1}}
    with pytest.raises(SettingsError, match="The nearest is `num_gpus`"):
        Launch({"applications": [{"import_path": "serve_app:build_app", "deployments": [stage]}]}, print)


@pytest.mark.parametrize("name", manifests.NAMES)
def test_each_manifest_builds_and_places_its_replicas(name):
    service = manifests.one(name, "RayService")["spec"]
    cluster, config = service["rayClusterConfig"], yaml.safe_load(service["serveConfigV2"])
    assert FAST_PATH.items() <= manifests.one(name, "ConfigMap")["data"].items()
    assert (cluster["rayVersion"], cluster["authOptions"]["mode"]) == (ray.__version__, "token")
    cpu, gpu = (group["template"]["spec"] for group in cluster["workerGroupSpecs"])
    waits = [service["rayClusterDeletionDelaySeconds"], *(pod["terminationGracePeriodSeconds"] for pod in (cpu, gpu))]
    assert min(waits) > DRAIN_S
    for pod in (cpu, gpu):  # Serve stops a replica DRAIN_S before the deadline, whether or not another has started.
        hook = " ".join(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"])
        assert 2 * DRAIN_S <= int(re.search(r"--seconds=(\d+)", hook)[1]) < pod["terminationGracePeriodSeconds"]

    ingress, *generators = build(config)
    kinds = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    kinds = kinds["available_node_types"]
    only_on_cpu = (
        kinds["cpu"]["resources"].keys() - (kinds["gpu"]["resources"] | kinds["headgroup"]["resources"]).keys()
    )
    for stage in (ingress, *(app._bound_deployment for app in ingress.init_args[2:4])):
        assert stage.ray_actor_options["resources"].keys() == only_on_cpu
    assert ingress._deployment_config.autoscaling_config.min_replicas == 2
    gpus = kinds["gpu"]["resources"]["GPU"] * kinds["gpu"]["max_workers"]
    for generator in generators:
        each = generator.ray_actor_options["num_gpus"] or len(generator._replica_config.placement_group_bundles)
        gpus -= each * generator._deployment_config.autoscaling_config.max_replicas
    assert gpus == 0


def closed(schema):
    """Kubernetes drops or refuses a field that the schema lacks."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        inner |= {"properties": {k: closed(v) for k, v in schema["properties"].items()}, "additionalProperties": False}
    return schema | inner


@cache
def validator():
    crd = yaml.load(manifests.rayservice_crd().read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    versions = crd["spec"]["versions"]
    return Draft4Validator(closed(next(v for v in versions if v["name"] == "v1")["schema"]["openAPIV3Schema"]))


@pytest.mark.parametrize("name", manifests.NAMES)
def test_each_manifest_fits_kuberays_schema(name):
    service = manifests.one(name, "RayService")
    validator().validate(service)
    assert not validator().is_valid(json.loads(json.dumps(service).replace("preStop", "preStopp")))


async def test_the_rules_and_the_dashboard_ask_for_metrics_that_exist(tmp_path):
    dashboard, alerts = (ROOT / "monitoring" / name for name in ("dashboard.json", "alerts.yaml"))
    text = (await LocalGraph(scripted_model()).http.get("/metrics")).text
    kinds = dict(re.findall(r"# TYPE (\w+) (\w+)", text))
    known = {name + "_bucket" * (kind == "histogram") for name, kind in kinds.items()}
    assert set(re.findall(r"baton_\w+", dashboard.read_text() + alerts.read_text())) - known == set()
    queries = [target["expr"] for panel in json.loads(dashboard.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"r{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", alerts, tmp_path / "panels.yaml")
    promtool("check", "metrics", text=text)
