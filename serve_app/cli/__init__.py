"""The `baton` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from ipaddress import ip_network
from pathlib import Path

from deployments.contracts.errors import BatonError, SettingsError
from deployments.contracts.model import DEFAULT_MAX_HOLD_S
from serve_app.cli.model_options import add_model_options


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """The whole command's, and that of `serve`."""
    parser = argparse.ArgumentParser(prog="baton", description="Serve open-weight chat models to agents.")
    parser.add_argument("--version", action="version", version=f"baton {version('baton-serve')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="serve a model, or a Serve config file, on this machine",
        epilog="It also takes the flags of `vllm serve`, and `baton vllm serve …` is a pasted command line.",
    )
    what = serve.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
    what.add_argument("--config", metavar="FILE", help="a file for `serve run`")
    serve.add_argument("--name", help="what clients send as `model` (default: MODEL)")
    serve.add_argument("--alias", dest="aliases", action="append", metavar="NAME", help="another name (repeatable)")
    serve.add_argument(
        "--engine", choices=["vllm", "transformers", "replay"], help="default: vllm on a GPU, else transformers"
    )
    add_model_options(serve)
    serve.add_argument("--replicas", type=int, metavar="N", help="how many Generate replicas run (default: 1)")
    serve.add_argument(
        "--max-hold-s", type=float, metavar="N", help="the longest wait for a full KV cache; 0 is off (default: 240)"
    )
    serve.add_argument("--force-include-usage", action="store_true", default=None, help="end every stream with usage")
    serve.add_argument(
        "--replace-media", action="store_true", default=None, help="refuse no media: put a notice in its place"
    )
    serve.add_argument("--store", metavar="URL", help="postgresql://…, sqlite:///FILE or off (default: a SQLite file)")
    serve.add_argument("--cache-mib", type=int, metavar="N", help="memory for each replica's caches (default: 512)")
    serve.add_argument(
        "--api-key", dest="api_keys", action="append", metavar="[NAME=]SECRET", help="require a key (repeatable)"
    )
    serve.add_argument("--api-key-file", metavar="FILE", help="one key a line; changes apply within seconds")
    serve.add_argument("--request-log", metavar="FILE", help="for one JSON line a request (default: Ingress's log)")
    serve.add_argument("--record", choices=["all", "problems"], help="keep whole requests for `baton explain`")
    serve.add_argument("--allow-keyless", action="store_true", default=None, help="serve beyond loopback without a key")
    serve.add_argument("--cors-origin", dest="cors_origins", action="append", metavar="ORIGIN", help="(repeatable)")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", type=_port, help="default: 8000")

    render = commands.add_parser("render", help="print the prompt for the Chat request on standard input")
    render.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    add_model_options(render)

    check = commands.add_parser("check", help="print a model's family as YAML, and prove it on the template")
    check.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    add_model_options(check)

    parse = commands.add_parser("parse", help="parse the model outputs on standard input, one JSON object a line")
    parse.add_argument(
        "--model", metavar="MODEL", help="use this model's family and vocabulary, not each line's family"
    )
    add_model_options(parse)
    parse.add_argument("--chunk", type=_positive, metavar="N", help="feed N characters at a time (default: all)")

    _add_usage(commands.add_parser("usage", help="print a running server's usage by key and model"))
    _add_explain(commands.add_parser("explain", help="show a recorded request's prompt, raw output and parse"))

    replay = commands.add_parser("replay", help="parse a replay script's replies again, and fail if a call is wrong")
    replay.add_argument("script", type=Path, metavar="FILE", help="as `baton explain --script` writes it")
    replay.add_argument("--model", metavar="MODEL", help="a hub id or a folder (default: the one in the script)")
    add_model_options(replay)

    _add_batch(commands.add_parser("batch", help="run a file of requests as a batch, and write the results"))
    _add_plan(commands.add_parser("plan", help="say how many replicas a number of agents needs"))
    _add_tools(commands.add_parser("tools", help="run a bundled MCP server"))
    return parser, serve


def _between(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        digits = text.replace(",", "").replace("_", "")  # vLLM logs its cache's size with commas.
        if not digits.isdecimal() or not low <= int(digits) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low:,} to {high:,}")
        return int(digits)

    return read


def _add_plan(parser: argparse.ArgumentParser) -> None:
    add, speed = parser.add_argument, "of a lone request with a prompt of 85,000 tokens"
    add("--agents", type=_between(1, 10**6), required=True, metavar="N", help="how many work at the same time")
    add("--kv-tokens", type=_between(1, 10**9), required=True, metavar="N", help="one replica's KV cache, in tokens")
    add("--log", type=Path, nargs="+", metavar="FILE", help="Ingress's logs (default: a coding agent's traffic)")
    add("--model", metavar="NAME", help="which of the log's models to plan for")
    add("--prefill-tokens-per-s", type=_between(1, 10**7), metavar="N", help=f"{speed} (default: 22,000)")
    add("--decode-tokens-per-s", type=_between(1, 10**4), metavar="N", help=f"{speed} (default: 137)")
    add("--max-pause-s", type=_between(0, 3600), default=300, metavar="N", help="cuts longer pauses (default: 300)")
    add("--max-hold-s", type=_between(0, 3600), default=DEFAULT_MAX_HOLD_S, metavar="N", help="(default: %(default)s)")


def _url(text: str) -> str:
    if not re.match("https?://[^/]", text):
        raise argparse.ArgumentTypeError("it must be an http or https URL")
    return text


def _add_server(parser: argparse.ArgumentParser) -> None:
    url = os.environ.get("BATON_URL") or "http://127.0.0.1:8000"
    parser.add_argument("--url", type=_url, default=url, help="default: $BATON_URL, or http://127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="SECRET", help="default: $BATON_API_KEY")


def _add_usage(parser: argparse.ArgumentParser) -> None:
    _add_server(parser)
    parser.add_argument("--key", metavar="NAME", help="look only at this key")
    parser.add_argument("--start", metavar="TIME", help="such as 2027-01-01, in UTC (default: 31 days before the end)")
    parser.add_argument("--end", metavar="TIME", help="not included (default: now)")
    parser.add_argument("--model", metavar="NAME", help="look only at this model")
    parser.add_argument("--by", default="key,model", help="any of hour, day, key and model (default: key,model)")
    parser.add_argument("--csv", action="store_true", help="print CSV instead of a table")


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="of the reply, the request, an item or a call")
    _add_server(parser)
    parser.add_argument("--key", metavar="NAME", help="look only at this key's requests")
    parser.add_argument("--script", type=Path, metavar="FILE", help="write a replay script of the reply")
    parser.add_argument("--full", action="store_true", help="show all of a long prompt, not just its ends")


def _add_batch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="JSON Lines in OpenAI's format, or the id of a batch to follow")
    _add_server(parser)
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="default: FILE with the ending .results.jsonl"
    )
    parser.add_argument("--endpoint", metavar="PATH", help="default: the first line's `url`")


def _add_tools(parser: argparse.ArgumentParser) -> None:
    tools = parser.add_subparsers(dest="tool", required=True, metavar="TOOL")
    browser = tools.add_parser("browser", help="search through SearXNG, open pages and find in them")
    browser.add_argument("--search-url", type=_url, required=True, metavar="URL", help="a SearXNG with `json` enabled")
    browser.add_argument(
        "--allow", type=ip_network, action="append", metavar="CIDR", help="a private network to open (repeatable)"
    )
    python = tools.add_parser("python", help="run code under bubblewrap")
    python.add_argument("--python", metavar="FILE", help="the interpreter, with its packages (default: Baton's)")
    for tool, flag, default, meaning in (
        (browser, "--timeout", 30, "seconds for a call"),
        (browser, "--max-page-mib", 4, "of a page that are read"),
        (python, "--timeout", 120, "seconds for a call"),
        (python, "--memory-mib", 1024, "for each response"),
        (python, "--processes", 16, "for each response, threads included"),
        (python, "--max-output", 16_000, "bytes from a call"),
        (python, "--max-responses", 16, "that have an interpreter at once"),
    ):
        tool.add_argument(flag, type=_positive, default=default, metavar="N", help=f"{meaning} (default: {default})")
    for tool, port in ((browser, 8101), (python, 8102)):
        tool.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
        tool.add_argument("--port", type=_port, default=port, help=f"default: {port}")


def read_options(arguments: list[str]) -> argparse.Namespace:
    parser, serve = _parsers()
    is_pasted = arguments[:2] == ["vllm", "serve"]
    if not is_pasted and arguments[:1] != ["serve"]:
        return parser.parse_args(arguments)
    from serve_app.cli.vllm_command import translate

    translation = translate(arguments[1 + is_pasted :], serve, is_pasted)
    return parser.parse_args(["serve", *translation.own], argparse.Namespace(translation=translation))


def main(arguments: list[str] | None = None) -> int:
    try:
        options = read_options(sys.argv[1:] if arguments is None else arguments)
        # The command NAME is the function NAME in the module `serve_app.cli.NAME`.
        vars(importlib.import_module(f"{__name__}.{options.command}"))[options.command](options)
    except (BatonError, SettingsError) as error:
        print(f"baton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
