"""Each private interface of Ray that Baton uses. After an upgrade of Ray, a failure here names what has changed."""

import inspect
import pkgutil
import re

import pytest

from deployments.runtime import ray_private
from tests.support.server import ROOT

COMMON, GCS = "ray.serve._private.common:", "ray._raylet:GcsClient"
CLIENT, WORKER = "ray.serve._private.client:ServeControllerClient", "ray._private.worker:"
USED = {
    "ray.serve._private.long_poll:LongPollClient": "host_actor key_listeners call_in_event_loop client_id",
    "ray.serve._private.long_poll:LongPollNamespace.DEPLOYMENT_TARGETS": "",
    "ray.serve._private.long_poll:LongPollNamespace.DEPLOYMENT_CONFIG": "",
    f"{COMMON}DeploymentTargetInfo": "running_replicas",
    f"{COMMON}RunningReplicaInfo": "replica_id replica_metadata max_ongoing_requests routing_stats",
    f"{COMMON}ReplicaID": "unique_id deployment_id",
    "ray.serve:get_deployment_handle": "_check_exists",
    "ray.serve.context:ReplicaContext": "_deployment_config",
    "ray.serve._private.config:DeploymentConfig": "max_ongoing_requests max_queued_requests",
    "ray.serve.context:_get_global_client": "",
    "ray.serve._private.controller:ServeController.get_serve_instance_details": "",
    "ray.serve._private.api:serve_start": "proxy_location grpc_options global_tracing_config controller_options",
    f"{CLIENT}.deploy_apps": "_blocking",
    f"{CLIENT}.delete_apps": "blocking",
    f"{CLIENT}.get_serve_details": "",
    f"{WORKER}global_worker.get_out_file_path": "",
    f"{WORKER}global_worker.node": "",
    "ray._private.node:Node.get_logs_dir_path": "",
    "ray._private.node:Node.remaining_processes_alive": "",
    "ray.experimental.internal_kv:internal_kv_get_gcs_client": "",
    "ray.core.generated.gcs_pb2:GcsNodeInfo.ALIVE": "",
    "ray.core.generated.autoscaler_pb2:DRAIN_NODE_REASON_PREEMPTION": "",
}
GCS_METHODS = [
    *(f"async_internal_kv_{verb}" for verb in ("put", "keys", "multi_get", "del")),
    *("get_all_node_info", "async_get_all_actor_info", "drain_node"),
]


@pytest.mark.parametrize("name", USED)
def test_it_exists_with_the_parameters_that_baton_relies_on(name):
    found = pkgutil.resolve_name(name)
    if wanted := USED[name].split():
        assert set(wanted) <= inspect.signature(found).parameters.keys()


@pytest.mark.parametrize("method", GCS_METHODS)
def test_the_heads_client_has_the_method(method):
    assert callable(getattr(pkgutil.resolve_name("ray._raylet:InnerGcsClient"), method))


def test_serve_counts_requests_under_the_name_that_replicas_report():
    assert pkgutil.resolve_name(f"{COMMON}RUNNING_REQUESTS_KEY") == ray_private.ONGOING_REQUESTS_METRIC


def test_no_other_module_imports_a_private_part_of_ray():
    private = re.compile(r"\bray(\.\w+)*(\._| import _|\.experimental|\.core\.generated)|_by_reference|_check_exists")
    sources = [file for package in ("serve_app", "deployments") for file in (ROOT / package).rglob("*.py")]
    assert [file.name for file in sources if private.search(file.read_text())] == ["ray_private.py"]
