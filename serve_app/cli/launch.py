"""Deploying a Serve config and following its state. Unlike `serve run`, this notices a failure."""

import asyncio
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import (
    ApplicationStatusOverview,
    DeploymentSchema,
    HTTPOptionsSchema,
    RayActorOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from deployments.contracts.errors import SettingsError
from deployments.generate.engines import ENGINES
from deployments.generate.grammar.probe import probe
from deployments.model.files import weights
from deployments.runtime import ray_private
from serve_app.access.keys import Keys
from serve_app.build.application import DRAIN_S, gpus_needed
from serve_app.build.resolve import default_engine, resolve
from serve_app.cli.cluster import has_gpu_device
from serve_app.cli.serve_config import IMPORT_PATH, MODEL_IMPORT_PATH
from serve_app.cli.vllm_command import refuse_unknown_arguments
from serve_app.hooks.loading import imported
from serve_app.http.origins import refuse_exposure
from serve_app.settings.application import AdmissionLimits, ModelSettings, checked, no_such_setting, read_settings
from serve_app.settings.store import default_url
from serve_app.store.database import Database

_PROXY_START_S = 60
_NESTED = {"autoscaling_config": AutoscalingConfig, "ray_actor_options": RayActorOptionsSchema}


def _cause(message: str) -> str:
    """The last line of a traceback, which is what a status message mostly is."""
    lines = [line for line in message.splitlines() if line.strip()]
    errors = [index for index, line in enumerate(lines) if "Error: " in line and not line.startswith(" ")]
    return "\n".join(lines[errors[-1] if errors else 0 :]).removeprefix(f"{SettingsError.__module__}.SettingsError: ")


async def _try_store(url: str) -> None:
    database = Database(url)
    try:
        await database.open()
    except ConnectionError as error:
        raise SettingsError(str(error)) from None
    finally:
        await database.close()


def _refuse_unknown_keys(config: dict[str, Any]) -> None:
    """Serve drops them without a word."""
    places: list[tuple[str, dict[str, Any], Any]] = [("", config, ServeDeploySchema)]
    places.append(("http_options.", config.get("http_options") or {}, HTTPOptionsSchema))
    for index, app in enumerate(config["applications"]):
        places.append((f"applications[{index}].", app, ServeApplicationSchema))
        for number, stage in enumerate(app.get("deployments") or ()):
            path = f"applications[{index}].deployments[{number}]."
            places.append((path, stage, DeploymentSchema))
            places += [(f"{path}{key}.", stage.get(key) or {}, schema) for key, schema in _NESTED.items()]
            if (app["import_path"], stage["name"]) == (IMPORT_PATH, "Ingress"):
                checked(AdmissionLimits, stage.get("user_config") or {}, under=("user_config",))
    for path, values, schema in places:
        for key in values.keys() - schema.model_fields.keys():
            if not str(key).startswith("x-"):  # A place for YAML's anchors.
                raise no_such_setting(f"{path}{key}", str(key), schema.model_fields)


def _models(app: ServeApplicationSchema) -> list[tuple[ModelSettings, dict[str, Any]]]:
    """Each with its mapping in the config."""
    if app.import_path == IMPORT_PATH:
        return list(zip(read_settings(app.args).models, app.args.get("models") or (), strict=True))
    return [(checked(ModelSettings, app.args), app.args)] if app.import_path == MODEL_IMPORT_PATH else []


class Launch:
    def __init__(self, config: dict[str, Any], say: Callable[[str], None]) -> None:
        self._config = checked(ServeDeploySchema, config)
        _refuse_unknown_keys(config)
        self._say = say
        self._gpus = 0
        self.is_ready = False
        self.host = self._config.http_options.host or "127.0.0.1"
        self.port = self._config.http_options.port
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        self.url = f"http://[{local}]:{self.port}" if ":" in local else f"http://{local}:{self.port}"

    def check_exposure(self, keys: Keys) -> None:
        for app in self._config.applications:
            if app.import_path == IMPORT_PATH:
                refuse_exposure(self.host, keys, read_settings(app.args))

    def check_hooks(self) -> None:
        """Those of an application with a `runtime_env` may be found only there."""
        for app in self._config.applications:
            if app.import_path == IMPORT_PATH and not app.runtime_env.keys() - {"env_vars"}:
                for place, hook in read_settings(app.args).hooks.by_place():
                    imported(place, hook)

    def open_stores(self) -> None:
        """A replica starts while its database is down. Here, that is more likely a wrong URL."""
        for app in self._config.applications:
            if app.import_path == IMPORT_PATH and (url := read_settings(app.args).store) != "off":
                try:
                    asyncio.run(_try_store(url or default_url()))
                except SettingsError as error:
                    if url:
                        raise
                    self._say(f"{error} Until it can, requests that need it get a 503.")

    def fetch_models(self) -> None:
        """Check the settings and download the files here, where the user sees progress and errors."""
        has_gpu = has_gpu_device()
        for app in self._config.applications:
            placed_by_hand = {d.name for d in app.deployments if "ray_actor_options" in d.model_fields_set}
            for model, given in _models(app):
                given["engine"] = engine = model.engine or default_engine(has_gpu)
                if not (info := ENGINES[engine]).is_installed:
                    lock = info.optional_package
                    raise SettingsError(f"The {engine} engine is not installed. Run `make install LOCK={lock}`.")
                if engine == "vllm":
                    refuse_unknown_arguments(model.engine_args)
                self._say(f"Fetching {model.source}")
                info.check_memory(loaded := resolve(model, engine))
                spec = loaded.spec
                if info.uses_baton_weights:
                    weights(spec.source)
                if spec.deployment not in placed_by_hand and model.actor_options.num_gpus is None:
                    self._gpus += gpus_needed(spec) * (
                        model.autoscaling.min_replicas if model.autoscaling else model.replicas
                    )
                kind = f"task {spec.task}" if spec.pooling else f"family {spec.family}"
                self._say(f"{spec.name}: {kind}, engine {engine}, {spec.max_model_len} tokens of context")
                if spec.format_problem:
                    self._say(f"{spec.name}: {spec.format_problem}")
        probe.stop()

    def deploy(self) -> None:
        if self._gpus > (gpus := int(ray.cluster_resources().get("GPU", 0))):
            raise SettingsError(f"The models need {self._gpus} GPU(s), and this machine has {gpus}.")
        self._say(f"Starting the graph. Its logs are in {ray_private.logs_folder()}")
        self._serve = ray_private.ServeInstance(self._config)

    def wait_until_ready(self) -> None:
        started = last_word = time.monotonic()
        up: set[str] = set()
        while True:
            apps = serve.status().applications
            stages = {name: stage for app in apps.values() for name, stage in app.deployments.items()}
            for name in sorted({name for name, stage in stages.items() if stage.status == "HEALTHY"} - up):
                up.add(name)
                self._say(f"  {name} is up after {time.monotonic() - started:.0f} s")
            for app in apps.values():
                self._check(app)
            if len(apps) == len(self._config.applications) and all(app.status == "RUNNING" for app in apps.values()):
                break
            if time.monotonic() - last_word > 30:
                last_word = time.monotonic()
                self._say(f"  waiting for {', '.join(sorted(stages.keys() - up)) or 'the application to be built'}")
            time.sleep(0.3)
        self._wait_for_proxy()
        self.is_ready = True

    def watch(self) -> None:
        """Return only by an interrupt, or by an error if Ray itself is gone."""
        while ray_private.are_node_processes_alive():
            time.sleep(1)
        raise SettingsError("One of Ray's processes has died. Its logs say why.")

    def drain(self) -> None:
        """A signal to the whole process group stops Ray as well, and Serve would then never answer."""
        done: Future[None] = Future()
        is_over = threading.Event()

        def run() -> None:
            try:
                self._drain(is_over)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            while not wait([done], 0.5).done:
                if not ray_private.are_node_processes_alive():
                    raise SettingsError("Ray stopped before the requests had finished. Signal only this process.")
        finally:
            is_over.set()
        done.result()

    def _drain(self, is_over: threading.Event) -> None:
        """This thread can outlive Ray. It then makes no new call, since that would start another cluster."""
        # Serve stops an application's deployments all at once, which would fail a request that is between two.
        asyncio.run(self._drain_ingress())
        if not is_over.is_set():
            self._serve.start_deleting([app.name for app in self._config.applications])
        while not is_over.wait(0.2) and self._serve.has_applications():
            pass

    async def _drain_ingress(self) -> None:
        names = [app.name for app in self._config.applications if app.import_path == IMPORT_PATH]
        drains = [serve.get_deployment_handle("Ingress", name).broadcast("drain") for name in names]
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                await asyncio.gather(*(drain.results_async() for drain in drains), return_exceptions=True)

    def _check(self, app: ApplicationStatusOverview) -> None:
        for name, stage in app.deployments.items():
            if stage.status == "DEPLOY_FAILED":
                raise SettingsError(f"{name} could not start: {_cause(stage.message)}")
        if app.status == "DEPLOY_FAILED":
            raise SettingsError(f"The graph could not start: {_cause(app.message)}")

    def _wait_for_proxy(self) -> None:
        app = next((app for app in self._config.applications if app.import_path == IMPORT_PATH), None)
        health = f"{self.url}{(app.route_prefix or '').rstrip('/')}/health" if app else f"{self.url}/-/healthz"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _PROXY_START_S
        while True:
            try:
                direct.open(health, timeout=5).close()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise SettingsError(f"The graph is up, but {health} does not answer: {error}") from None
            time.sleep(0.2)
