"""The two fuzzers, which `make chaos` installs into `.clients/fuzz`."""

import asyncio
import os
import re
import subprocess
import sys
import time

from tests.support.models import smol_folder
from tests.support.server import ROOT, Server

INSTALLED = ROOT / ".clients" / "fuzz"


def _parsers(folder, seconds):
    command = [
        sys.executable,
        "-m",
        "tests.chaos.fuzz_parser",
        f"-max_total_time={seconds}",
        "-timeout=10",
        "-max_len=300",
    ]
    env = os.environ | {"PYTHONPATH": str(INSTALLED / "atheris")}
    done = subprocess.run([*command, f"-artifact_prefix={folder}/"], cwd=ROOT, env=env, capture_output=True, text=True)
    runs = re.search(r"Done (\d+) runs", done.stderr)
    return (True, f"{int(runs[1]):,} inputs, no find.") if runs else (False, done.stdout[-1500:] + done.stderr[-500:])


def _routes(folder, seconds):
    with Server.baton(
        smol_folder(), "--name", "m", "--alias", "*", "--engine", "replay", "--engine-arg", "max_model_len=128"
    ) as server:
        server.wait_until_ready()
        command = [
            INSTALLED / "bin/schemathesis",
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            "not_a_server_error",
        ]
        command += ["--phases", "fuzzing", "--max-examples", "100", "--request-timeout", "60", "--no-color"]
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                return False, done.stdout[-5000:]
        lines = server.requests()
        failed = [line for line in lines if line["status"] >= 500 or line.get("error") == "BatonError"]
        served = sum(line["status"] == 200 for line in lines)
        return (
            not failed,
            f"{len(lines):,} requests, {served:,} of them served. {len(failed)} failed through the server's fault.",
        )


async def parsers(folder, seconds):
    return await asyncio.to_thread(_parsers, folder, seconds)


async def routes(folder, seconds):
    return await asyncio.to_thread(_routes, folder, seconds)
