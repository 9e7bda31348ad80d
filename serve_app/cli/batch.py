"""`baton batch` submits a file of requests, shows the progress, and writes the results."""

import argparse
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from deployments.contracts.errors import BatonError, Unavailable
from deployments.contracts.json_text import read_json
from serve_app.cli.client import ask, printable

POLL_S = 1.0
_PATIENCE_S = 600
_ENDINGS = ("completed", "failed", "expired", "cancelled")


def _endpoint(file: BinaryIO) -> str:
    for line in file:
        with suppress(ValueError, LookupError, TypeError):
            return str(read_json(line)["url"])
    raise BatonError(f"No line of {file.name} is JSON with a `url`. Name the route with --endpoint.")


def _submit(options: argparse.Namespace) -> str:
    with Path(options.file).open("rb") as file:
        endpoint = options.endpoint or _endpoint(file)
        file.seek(0)
        uploaded = ask(options, "/v1/files", {"purpose": "batch"}, file).json()
    body = {"input_file_id": uploaded["id"], "endpoint": endpoint}
    batch_id: str = ask(options, "/v1/batches", body).json()["id"]
    print(
        f"Submitted {batch_id}. It goes on if you interrupt: follow it again with `baton batch {batch_id}`.",
        file=sys.stderr,
    )
    return batch_id


def _follow(options: argparse.Namespace, batch_id: str, patience_s: float) -> dict[str, Any]:
    shown, heard_at = "", time.monotonic()
    while True:
        try:
            found: dict[str, Any] = ask(options, f"/v1/batches/{batch_id}").json()
        except Unavailable:  # The batch outlives the replica that has just gone.
            if time.monotonic() - heard_at >= patience_s:
                raise
        else:
            counts, heard_at, patience_s = found["request_counts"], time.monotonic(), _PATIENCE_S
            text = "{}: {completed:,} of {total:,} answered, {failed:,} failed".format(found["status"], **counts)
            has_ended = found["status"] in _ENDINGS
            if text != shown:
                print(
                    f"{(shown := text):60}",
                    end="\r" if sys.stderr.isatty() and not has_ended else "\n",
                    file=sys.stderr,
                )
            if has_ended:
                return found
        time.sleep(POLL_S)


def _write(options: argparse.Namespace, found: dict[str, Any], output: BinaryIO) -> None:
    for file_id in filter(None, (found["output_file_id"], found["error_file_id"])):
        output.write(content := ask(options, f"/v1/files/{file_id}/content").content)
        for line in content.split(b"\n", 5)[:-1] if file_id == found["error_file_id"] else ():
            print(printable(read_json(line)["error"]["message"]), file=sys.stderr)


def batch(options: argparse.Namespace) -> None:
    is_id = re.fullmatch("batch_[0-9a-f]{32}", options.file)
    path = options.output or Path(f"{options.file.removesuffix('.jsonl')}.results.jsonl")
    if path.resolve() == Path(options.file).resolve():
        raise BatonError("--output would overwrite the input.")
    try:
        if not path.absolute().parent.is_dir():
            raise BatonError(f"The folder of {path} does not exist.")
        found = _follow(options, options.file, 0) if is_id else _follow(options, _submit(options), _PATIENCE_S)
        if found["errors"]:
            raise BatonError(found["errors"]["data"][0]["message"])
        with path.open("wb") as output:
            _write(options, found, output)
    except OSError as error:
        raise BatonError(f"{error.filename or path} cannot be used: {error.strerror}.") from None
    print(f"Wrote {path}.", file=sys.stderr)
    if failed := found["request_counts"]["failed"]:
        raise BatonError(f"{failed:,} line(s) failed. They are at the end of that file.")
