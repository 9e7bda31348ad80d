"""`baton tools` runs one of the bundled MCP servers."""

import argparse
import asyncio
import ipaddress
import os
import socket
import sys

from mcp.server.mcpserver import MCPServer

from deployments.contracts.errors import SettingsError
from serve_app.tools.bundled.hosting import host

KEY = "BATON_TOOLS_KEY"


def tools(options: argparse.Namespace) -> None:
    asyncio.run(_run(options))


async def _run(options: argparse.Namespace) -> None:
    key = os.environ.get(KEY, "").strip()
    server = _browser(options) if options.tool == "browser" else await _python(options)
    is_v6 = ":" in options.host
    try:
        listener = socket.create_server(
            (options.host, options.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET
        )
    except OSError as error:
        raise SettingsError(f"Cannot listen on {options.host}:{options.port}: {error.strerror}.") from None
    with listener:
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            raise SettingsError(f"Beyond loopback this server needs a key. Set {KEY}.")
        url = f"http://{f'[{options.host}]' if is_v6 else options.host}:{options.port}/mcp"
        await host(server, listener, key, lambda: print(f"The {options.tool} tool is ready at {url}", flush=True))


def _browser(options: argparse.Namespace) -> MCPServer:
    from serve_app.tools.bundled.browser.server import browser_server
    from serve_app.tools.bundled.browser.web import Web

    return browser_server(Web(options.search_url, options.allow or (), options.max_page_mib * 2**20, options.timeout))


async def _python(options: argparse.Namespace) -> MCPServer:
    from serve_app.tools.bundled.python.sandbox import SandboxLimits
    from serve_app.tools.bundled.python.server import python_server, tested_sandbox

    limits = SandboxLimits(options.timeout, options.memory_mib, options.processes, options.max_output)
    try:
        sandbox = await tested_sandbox(options.python or sys.executable, limits)
    except SettingsError as error:
        if options.python:
            raise
        print(f"{error}\nTrying /usr/bin/python3.", file=sys.stderr)
        sandbox = await tested_sandbox("/usr/bin/python3", limits)
    return python_server(sandbox, options.max_responses)
