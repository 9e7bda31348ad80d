"""A real graph whose config can be changed while it runs."""

import asyncio
import json
import sys

import psutil
import yaml

from serve_app.cli.cluster import free_ports
from serve_app.settings.environment import fast_path
from tests.support.models import smol_folder
from tests.support.server import Server


def model_application(name, **settings):
    args = {"source": str(smol_folder()), "name": name, "engine": "replay"} | settings
    return {"name": f"model-{name}", "import_path": "serve_app:build_model", "route_prefix": None, "args": args}


def front_application(deployments, **settings):
    args = {"model_applications": "model-*", "store": "off"} | settings
    return {"name": "baton", "import_path": "serve_app:build_app", "args": args, "deployments": deployments}


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def write(self, *applications):
        (self.folder / "new").write_text(yaml.safe_dump({"applications": list(applications)}))
        (self.folder / "new").replace(self.folder / "config.yaml")

    def start(self, nodes, env=None):
        """Enter what this returns."""
        [port] = free_ports(1)
        (self.folder / "state.json").write_text("[]")
        command = [sys.executable, "-m", "tests.support.ray_driver", str(self.folder), str(port), str(nodes)]
        self.server = Server.on_plain_ray(command, port, fast_path() | (env or {}))
        return self.server

    def replicas(self, name=""):
        """Those that run."""
        found = json.loads((self.folder / "state.json").read_text())
        return [r for r in found if r["deployment"].startswith(name) and psutil.pid_exists(r["pid"])]

    async def until(self, condition, seconds=180):
        await asyncio.to_thread(self.server.wait_for, condition, seconds)
