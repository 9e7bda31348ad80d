"""`baton serve`: start the graph, say when it is ready, and drain it on a signal."""

import argparse
import signal
import sys
from typing import Any

from serve_app.cli.cluster import check_port, local_ray, private_settings
from serve_app.cli.serve_config import serve_config


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def serve(options: argparse.Namespace) -> None:
    config = serve_config(options)
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    with private_settings() as folder:
        from serve_app.cli.launch import Launch

        launch = Launch(config, say)
        check_port(launch.host, launch.port)
        launch.fetch_models()
        say("Starting Ray")
        with local_ray(folder):
            signal.signal(signal.SIGTERM, _interrupt)  # Ray has installed a handler that exits at once.
            try:
                launch.deploy()
                launch.wait_until_ready()
                print(f"Baton is ready at {launch.url}", flush=True)
                launch.watch()
            except KeyboardInterrupt:
                if launch.is_ready:
                    say("Finishing the running requests. Interrupt again to stop at once.")
                    launch.drain()


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
