"""`baton serve` starts the graph, reports when it is ready, and drains it on a signal."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from serve_app.access.keys import API_KEYS, API_KEYS_FILE, Keys, listed
from serve_app.access.sealing import SEALING_KEYS, Sealer
from serve_app.cli.cluster import check_port, local_ray, private_settings
from serve_app.cli.serve_config import serve_config


def say(text: str) -> None:
    with suppress(OSError):  # The terminal may have closed.
        print(text, file=sys.stderr, flush=True)


def serve(options: argparse.Namespace) -> None:
    config = serve_config(options)
    for note in options.translation.notes:
        say(f"Note: {note}")
    keys = _pass_on_keys(options.api_keys or [], options.api_key_file)
    _catch_signals()
    with private_settings() as folder:
        from serve_app.cli.launch import Launch

        launch = Launch(config, say)
        launch.check_exposure(keys)
        check_port(launch.host, launch.port)
        sys.path.append(str(Path.cwd()))  # As `serve run` does, for hooks. Ray passes it on to the replicas.
        launch.check_hooks()
        launch.open_stores()
        launch.fetch_models()
        say("Starting Ray")
        with local_ray(folder):
            _catch_signals()  # Ray has installed a handler for SIGTERM that exits at once.
            try:
                launch.deploy()
                launch.wait_until_ready()
                print(f"Baton is ready at {launch.url}", flush=True)
                launch.watch()
            except KeyboardInterrupt:
                if launch.is_ready:
                    say("Finishing the running requests. Interrupt again to stop at once.")
                    launch.drain()


def _pass_on_keys(given: list[str], file: str | None) -> Keys:
    """Pass the API keys to the replicas through the environment, since Serve shows `args` in its status."""
    entries = listed(API_KEYS) + given
    if file := file or os.environ.get(API_KEYS_FILE):
        os.environ[API_KEYS_FILE] = file = str(Path(file).expanduser().absolute())
    Sealer(listed(SEALING_KEYS))
    os.environ[API_KEYS] = ",".join(entries)
    return Keys(entries, file)


def _catch_signals() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` ignores it, and that must stay so.
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
