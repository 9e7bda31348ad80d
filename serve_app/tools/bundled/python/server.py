"""The `python` tool."""

from typing import Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult

from deployments.contracts.errors import SettingsError
from serve_app.tools.bundled.hosting import IDLE_S, StatefulServer, answer, response_of
from serve_app.tools.bundled.python.jail import FOLDER, Caps, Jail
from serve_app.tools.bundled.python.notebook import Notebook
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


async def working_jail(python: str, caps: Caps) -> Jail:
    """Or a `SettingsError` that says why there is none."""
    jail = Jail(python, caps)
    notebook = Notebook(jail)
    try:
        output, _ = await notebook.run(_SELF_TEST.format(processes=caps.processes))
    finally:
        notebook.close()
    if output != "sandbox False bounded\n":
        raise SettingsError(
            f"The sandbox does not work with {python}, and model code never runs without it: {output[:500]}"
        )
    return jail


def python_server(jail: Jail, most_responses: int) -> StatefulServer:
    states = States(lambda: Notebook(jail), most_responses, IDLE_S)
    server = StatefulServer("baton-python", states)

    @server.tool(
        description="Runs Python as a notebook does: it gives the output and the value of the last expression. "
        f"Variables, and files in {FOLDER}, last until your answer. There is no network. "
        f"A call ends after {jail.caps.timeout_s:g} s."
    )
    async def python(context: Context[Any, Any], code: str) -> CallToolResult:
        async with states.use(response_of(context)) as notebook:
            output, is_lost = await notebook.run(code)
        return answer(output or "(no output)", is_lost)

    return server
