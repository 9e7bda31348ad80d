"""The `python` tool."""

from typing import Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult

from deployments.contracts.errors import SettingsError
from serve_app.tools.bundled.hosting import IDLE_S, StatefulServer, response_of, tool_result
from serve_app.tools.bundled.python.notebook import Notebook
from serve_app.tools.bundled.python.sandbox import FOLDER, Sandbox, SandboxLimits
from serve_app.tools.bundled.states import States

_SELF_TEST = """
import os, socket, time
def forks():
    try:
        for _ in range({processes}):
            if not os.fork():
                time.sleep(60)
    except OSError:
        return "bounded"
print(socket.gethostname(), os.path.exists("/etc/passwd"), forks())
"""


async def tested_sandbox(python: str, limits: SandboxLimits) -> Sandbox:
    """Build a sandbox and test that it confines code, or raise a `SettingsError` that says why it does not."""
    sandbox = Sandbox(python, limits)
    notebook = Notebook(sandbox)
    try:
        output, _ = await notebook.run(_SELF_TEST.format(processes=limits.processes))
    finally:
        notebook.close()
    if output != "sandbox False bounded\n":
        raise SettingsError(
            f"The sandbox does not work with {python}, and model code never runs without it: {output[:500]}"
        )
    return sandbox


def python_server(sandbox: Sandbox, max_responses: int) -> StatefulServer:
    states = States(lambda: Notebook(sandbox), max_responses, IDLE_S)
    server = StatefulServer("baton-python", states)

    @server.tool(
        description="Runs Python as a notebook does: it gives the output and the value of the last expression. "
        f"Variables, and files in {FOLDER}, last until your answer. There is no network. "
        f"A call ends after {sandbox.limits.timeout_s:g} s."
    )
    async def python(context: Context[Any, Any], code: str) -> CallToolResult:
        async with states.use(response_of(context)) as notebook:
            output, is_lost = await notebook.run(code)
        return tool_result(output or "(no output)", is_lost)

    return server
