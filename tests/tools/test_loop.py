"""The tool loop, against a real MCP server."""

import asyncio
import sys

import pytest

from serve_app.cli.cluster import free_ports
from serve_app.runs import manager
from serve_app.store.errors import StoreDown
from tests.support.local import until
from tests.support.responses import check_stream
from tests.support.server import Server
from tests.support.stores import cut_off, settled

HARBOUR = {"type": "mcp", "server_label": "harbour", "require_approval": "never"}
RING = {"type": "function", "name": "ring"}
AS_PROGRAM = [sys.executable, "-m", "tests.support.harbour"]


async def ask(graph, text, tools=(HARBOUR,), **fields):
    return check_stream(await graph.respond(text, tools=list(tools), stream=True, **fields))


def kinds(response):
    return [item["type"].removeprefix("mcp_") for item in response["output"]]


def calls(response):
    return [item for item in response["output"] if item["type"] == "mcp_call"]


def answer(response):
    assert response["status"] == "completed"
    return response["output"][-1]["content"][0]["text"]


@pytest.mark.parametrize("transport", ["http", "sse", "stdio"])
async def test_rounds_share_one_response(replica, mcp, transport):
    servers = {"http": {"url": mcp.url}, "sse": {"url": mcp.sse_url}, "stdio": {"command": AS_PROGRAM}}
    graph = await replica(server=servers[transport])
    response = await ask(graph, "Brest?")
    assert kinds(response) == ["list_tools", "reasoning", "call", "call", "message"]
    assert [(call["name"], call["output"]) for call in calls(response)] == [("tide", "11:40"), ("tide", "12:10")]
    prompts = [prompt.sequences[0].prompt_ids for prompt in graph.prompts]
    assert response["usage"]["input_tokens"] == sum(map(len, prompts))
    assert [prompts[2][: len(ids)] for ids in prompts] == prompts
    counted = await graph.post("/v1/responses/input_tokens", input="Brest?", tools=[HARBOUR])
    assert counted["input_tokens"] == len(prompts[0])
    await until(lambda: not graph.state.registry.tasks)


async def test_a_later_turn_reads_the_same_history_and_lists_nothing(graph, mcp):
    first = await ask(graph, "Both?")
    assert kinds(first) == ["list_tools", "message", "call", "call", "message"]
    before = graph.last_prompt()
    mcp.headers.clear()
    stored = await ask(graph, "We met.", previous_response_id=first["id"])
    assert graph.last_prompt().startswith(before + "Both are known.")
    assert (kinds(stored), mcp.headers) == (["message"], [])
    turns = [{"role": "user", "content": text} for text in ("Both?", "We met.")]
    await ask(graph, [turns[0], *first["output"], turns[1]], store=False)
    assert graph.prompts[-1] == graph.prompts[-2]
    assert len((await graph.openai().responses.input_items.list(stored["id"])).data) == 7


async def test_parallel_calls_run_at_once(graph):
    assert [call["output"] for call in calls(await ask(graph, "Meet."))] == ["We met."] * 2


async def test_a_call_to_the_clients_function_ends_the_response(graph):
    first = await ask(graph, "Mixed?", [HARBOUR, RING])
    assert (kinds(first), calls(first)[0]["output"]) == (["list_tools", "call", "function_call"], "12:10")
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "We met."}
    await ask(graph, [result], [HARBOUR, RING], previous_response_id=first["id"])
    assert "tool harbour__tide\n12:10<|im_end|>\n<|im_start|>tool ring\nWe met." in graph.last_prompt()


@pytest.mark.parametrize(
    ("choice", "first"),
    [
        ("required", ("required", 6)),
        ({"type": "mcp", "server_label": "harbour"}, ("required", 5)),
        ({"type": "mcp", "server_label": "harbour", "name": "tide"}, ("named", 1)),
    ],
)
async def test_a_forced_choice_binds_the_first_round_only(graph, choice, first):
    await ask(graph, "Brest?", [HARBOUR, RING], tool_choice=choice)
    shapes = [(prompt.constraints.tool_choice, len(prompt.constraints.allowed_tools)) for prompt in graph.prompts]
    assert shapes == [first, ("auto", 6), ("auto", 6)]


@pytest.mark.parametrize(
    ("question", "settings", "fields"),
    [
        ("Brest?", {"max_tool_rounds": 1}, {}),
        ("Brest?", {}, {"max_tool_calls": 1}),
        ("Both?", {}, {"max_tool_calls": 1}),
    ],
)
async def test_at_a_cap_the_model_must_answer(replica, mcp, question, settings, fields):
    graph = await replica(**settings)
    response = await ask(graph, question, [HARBOUR, RING], **fields)
    assert (mcp.log, len(calls(response)), answer(response)) == (["Brest"], 1, "Noted.")
    assert graph.prompts[-1].constraints.allowed_tools == ["ring"]


async def test_a_model_that_calls_on_after_the_cap_is_stopped(graph, mcp, monkeypatch):
    monkeypatch.setattr("serve_app.tools.loop._LAST", "")
    response = await ask(graph, "Brest?", [HARBOUR, RING], max_tool_calls=1)
    assert (mcp.log, answer(response), len(graph.prompts)) == (["Brest"], "", 2)


async def test_the_token_limit_counts_all_rounds_and_a_cut_call_is_not_run(graph, mcp):
    whole = (await ask(graph, "Brest?"))["usage"]["output_tokens"]
    for limit in range(1, whole, 3):
        mcp.log.clear()
        response = await ask(graph, "Brest?", max_output_tokens=limit)
        assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", limit)
        assert len(mcp.log) == [call["status"] for call in calls(response)].count("completed")


@pytest.mark.parametrize(
    ("question", "kind", "words"),
    [
        ("Atlantis?", "mcp_tool_execution_error", "No port Atlantis"),
        ("Broken?", "mcp_protocol_error", "must be a JSON object"),
        ("Drift.", "mcp_protocol_error", "no result within 2 s"),
    ],
)
async def test_a_failed_call_is_told_to_the_model(replica, question, kind, words):
    graph = await replica(tool_timeout_s=2)
    response = await ask(graph, question)
    [call] = calls(response)
    assert (call["status"], call["error"]["type"], answer(response)) == ("failed", kind, "Noted.")
    assert words in graph.last_prompt()


async def test_a_long_result_becomes_an_excerpt(replica):
    graph = await replica(max_tool_output=400)
    output = calls(await ask(graph, "Spill."))[0]["output"]
    assert output.startswith("Flood~")
    assert output.endswith("ebb\n[An image was left out here, because this model reads only text.]")
    assert len(output) < 450
    assert "too large" in calls(await ask(graph, "Deluge."))[0]["error"]["message"]


async def test_results_that_overflow_the_window_are_shortened(replica):
    assert answer(await ask(await replica(window=4096), "Spill all.")) == "Noted."
    assert (await ask(await replica(window=1024), "Spill all."))["status"] == "incomplete"


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_server_that_dies_in_mid_call_leaves_a_finished_response(replica, transport):
    [port] = free_ports(1)
    with Server([*AS_PROGRAM, str(port)] if transport == "http" else ["sleep", "60"], port) as server:
        await asyncio.to_thread(server.wait_for, lambda: transport == "stdio" or _listens(server))
        graph = await replica(server={"url": f"{server.url}/mcp"} if transport == "http" else {"command": AS_PROGRAM})
        response = await ask(graph, "Sink.", background=True)
        assert "went away" in calls(response)[0]["error"]["message"]
        assert answer(response) == "Noted."
        if transport == "http":
            response = await ask(graph, "We met.")
            assert "could not be reached" in response["output"][0]["error"]
            assert answer(response) == "Noted."
            await graph.respond(tools=[HARBOUR], tool_choice="required", status=400)


def _listens(server):
    return any(c.status == "LISTEN" for process in server.processes() for c in process.net_connections())


@pytest.mark.parametrize("background", [False, True])
async def test_cancelling_a_response_cancels_its_call(replica, mcp, background):
    one, other = await replica(), await replica()
    asking = asyncio.create_task(one.respond("Drift.", tools=[HARBOUR], background=background))
    await until(lambda: mcp.log == ["adrift"])
    if background:
        path = f"/v1/responses/{(await asking)['id']}"
        cancelled = await other.post(f"{path}/cancel")
        assert (cancelled["status"], calls(cancelled)[0]["status"]) == ("cancelled", "incomplete")
        assert check_stream(await other.get(path, stream=True)) == cancelled
    asking.cancel()
    await until(lambda: mcp.log == ["adrift", "cancelled"], 5)


@pytest.mark.parametrize("is_orderly", [False, True])
async def test_a_take_over_repeats_no_call(replica, mcp, monkeypatch, is_orderly):
    monkeypatch.setattr(manager, "LEASE_S", 1.0)
    one = await replica()
    queued = await one.respond("Tide, then drift.", tools=[HARBOUR], background=True)
    await until(lambda: len(mcp.log) == 2)
    [held] = one.state.manager._leases.leased.values()
    await until(lambda: held.run.loop.waiting == [1] and not held.run._steps and not held.unsaved)
    other = await replica()
    if is_orderly:
        await one.state.close()
    with cut_off(one):
        response = await settled(other, queued["id"])
    done, lost = calls(response)
    assert (done["output"], answer(response)) == ("11:40", "Noted.")
    assert "interrupted" in lost["error"]["message"]
    assert (mcp.log.count("Brest"), mcp.log.count("adrift")) == (1, 1)
    assert check_stream(await other.get(f"/v1/responses/{queued['id']}", stream=True)) == response


async def test_no_call_is_sent_before_that_is_stored(graph, mcp):
    queued = await graph.respond("Brest?", tools=[HARBOUR], background=True)
    [held] = graph.state.manager._leases.leased.values()
    with cut_off(graph):
        await until(lambda: held.run.loop.round.is_started)
        await asyncio.sleep(0.5)
        assert mcp.log == []
    assert answer(await settled(graph, queued["id"])) == "Both are known."


async def test_a_failure_after_a_call_does_not_invite_a_retry(graph, monkeypatch):
    async def fail(*_):
        raise StoreDown

    monkeypatch.setattr(graph.database, "write", fail)
    response = await graph.respond("Brest?", tools=[HARBOUR])
    assert (response["status"], len(calls(response))) == ("failed", 2)
