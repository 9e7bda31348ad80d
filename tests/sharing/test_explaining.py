"""From an id that a client saw to the log line, the recording and a replay script."""

import asyncio
import json
import re

import pytest

from deployments.contracts.errors import SettingsError
from serve_app.recording import recorder
from serve_app.store import recordings
from tests.support.local import LocalGraph, until
from tests.support.models import load
from tests.support.scripted import PORT, scripted_model, scripted_settings
from tests.support.stores import row_counts, settled
from tests.support.teams import shared_graph, using

DAYS = {"type": "object", "required": ["days"]}


def tools(api, schema=PORT):
    declared = {"name": "get_tide", "input_schema" if api == "messages" else "parameters": schema}
    return [{"function": declared} if api == "chat" else declared]


async def ask(graph, api, schema=PORT, **fields):
    method = {"chat": graph.chat, "responses": graph.respond, "messages": graph.message}[api]
    return await method("Both ports?", tools=tools(api, schema), **fields)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
async def test_every_id_finds_the_line_and_the_recording(sqlite, tmp_path, api, stream):
    async with LocalGraph(
        scripted_model(), store=sqlite, request_log=str(file := tmp_path / "log"), recorder={"sample": 1}
    ) as graph:
        reply = await ask(graph, api, DAYS, stream=stream, seed=7, temperature=0.5)
        ids = set(re.findall(r'"(?:id|call_id)": "([^"]+)"', json.dumps(reply)))
        found = [await graph.get(f"/v1/recordings/{each}") for each in ids]
    text = file.read_text().splitlines()[0]
    assert len(ids) >= 3
    assert [each for each in ids if each not in text] == []
    line = json.loads(text)
    assert all(each["log"] == line for each in found)
    assert (line["seed"], line["sampling"]["temperature"], line["finish_reasons"]) == (7, 0.5, ["tool_calls"])
    assert [(call["outcome"], call["keyword"]) for call in line["calls"]] == [("schema_miss", "required")] * 2
    assert "Brest" not in text
    [played] = found[0]["rounds"]
    assert (played["prompt_ids"], found[0]["request"]["seed"]) == ([graph.prompts[0].sequences[0].prompt_ids], 7)
    assert graph.model.tokenizer.decode(played["choices"][0]["output_ids"]).startswith("<think>Two calls.")


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, []),
        ({"sample": 1}, ["", "schema_miss", "InvalidRequest", "", "schema_miss"]),
        ({"keys": ["blue"]}, ["", "schema_miss"]),
        ({"problems": True}, ["schema_miss", "InvalidRequest", "schema_miss"]),
    ],
)
async def test_the_settings_choose_what_is_recorded(store, settings, kept):
    async with shared_graph(store=store, recorder=settings) as graph:
        await ask(using(graph, "red"), "chat")
        await ask(graph, "chat", DAYS)
        await graph.chat(temperature=9, status=400)
        await ask(using(graph, "blue"), "messages")
        await settled(graph, (await ask(graph, "responses", DAYS, background=True))["id"])
        listed = (await using(graph, "ops").get("/v1/recordings"))["data"][::-1]
        assert [each["problem"] for each in listed] == kept
        assert all([(await graph.get(f"/v1/recordings/{each['id']}"))["request"] for each in listed])
        assert len((await graph.get("/status"))["failures"]) == 3
        assert [each["key"] for each in (await using(graph, "blue").get("/status"))["failures"]] == ["blue"]


async def test_only_the_owner_or_an_admin_reads_and_deletes_a_recording(store):
    async with shared_graph(store=store, recorder={"sample": 1}) as graph:
        path = "/v1/recordings/" + (await using(graph, "red").chat(request_id="a/b c"))["id"]
        assert [(await using(graph, key).http.get(path)).status_code for key in ("red", "ops", "blue")] == [
            200,
            200,
            404,
        ]
        assert (await graph.get("/v1/recordings"))["data"] == []
        await graph.get(path, 403, key="red")
        assert [(await using(graph, key).http.delete(path)).status_code for key in ("blue", "red", "red")] == [
            404,
            200,
            404,
        ]
        assert await row_counts(graph) == {}


async def test_a_recording_holds_no_credential_of_a_tool_server(sqlite):
    server = {"type": "mcp", "server_label": "x", "server_url": "http://me:s3cret@127.0.0.1:9/mcp?key=s3cret"}
    server |= {"authorization": "s3cret", "headers": {"x-key": "s3cret"}}
    async with LocalGraph(scripted_model(), store=sqlite, recorder={"problems": True}) as graph:
        await graph.respond([{"type": "additional_tools", "tools": [server]}], tools=[server], status=400)
        [listed] = (await graph.get("/v1/recordings"))["data"]
        text = (await graph.http.get(f"/v1/recordings/{listed['id']}")).text
        assert ("s3cret" in text, text.count("127.0.0.1:9/mcp")) == (False, 2)


async def test_the_key_with_the_most_recordings_loses_its_oldest_and_old_ones_go(store, monkeypatch):
    monkeypatch.setattr(recorder, "TRIM_S", 0)
    async with shared_graph(store=store, recorder={"sample": 1, "max_mib": 0.01}) as graph:
        ids = [(await using(graph, key).chat())["id"] for key in ["blue"] + ["red"] * 20]
        await graph.services.recorder.saved(30)
        while await graph.database.read(recordings.excess, 0, 0.01 * 2**20):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        kept = [each["reply_id"] for each in (await using(graph, "ops").get("/v1/recordings"))["data"]][::-1]
        assert 2 < len(kept) < 10
        assert kept == [ids[0], *ids[1 - len(kept) :]]
        graph.services.set_limits({"recorder": {"max_age_days": 1e-9}})
        await using(graph, "red").get(f"/v1/recordings/{ids[-1]}", 404)
        assert len(await graph.database.read(recordings.excess, graph.services.recorder.since, 2**30)) == len(kept)


def test_the_recorder_and_the_log_say_what_they_need(tmp_path):
    with pytest.raises(SettingsError, match="needs the store"):
        LocalGraph(scripted_model()).services.set_limits({"recorder": {"problems": True}})
    with pytest.raises(SettingsError, match="cannot be written"):
        LocalGraph(scripted_model(), request_log=str(tmp_path))


async def test_the_log_follows_a_rotation_and_keeps_a_cause_from_another_stage(tmp_path):
    async with LocalGraph(scripted_model(), request_log=str(file := tmp_path / "log")) as graph:
        await graph.chat()
        await until(file.read_text)
        file.rename(tmp_path / "old")
        graph.engine.run = lambda job: {}["a client's text"]
        assert "KeyError" not in str(await graph.chat(status=500))
    assert re.fullmatch(r"Generate: KeyError in [\w.]+, line \d+", json.loads(file.read_text())["cause"])


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_inspected_request_has_the_prompt_of_a_real_one(sqlite, api):
    async with LocalGraph(scripted_model(), store=sqlite) as graph:
        turns = [{"role": "user", "content": "Both ports?"}]
        body = {"input" if api == "responses" else "messages": turns, "tools": tools(api), "max_tokens": 500}
        body |= {"stream": True, "store": True} | ({"background": True} if api == "responses" else {})
        dry, run = [(await graph.http.post(f"/inspect/{api}?generate={flag}", json=body)).json() for flag in (0, 1)]
        assert (len(graph.prompts), dry["reply"], await row_counts(graph)) == (1, None, {})
        await ask(graph, api)
        assert (
            dry["rounds"][0]["prompt_ids"]
            == run["rounds"][0]["prompt_ids"]
            == [graph.prompts[1].sequences[0].prompt_ids]
        )
        assert [call["outcome"] for call in run["rounds"][0]["choices"][0]["calls"]] == ["valid"] * 2
        assert run["reply"]["id"] == run["log"]["reply_id"]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"schema": DAYS}, 1, "outcome: schema_miss at required"),
        ({}, 0, "outcome: valid"),
        ({"schema": DAYS, "max_tokens": 35}, 0, "outcome: cut_off"),
        ({"stop": "king", "n": 2, "logit_bias": {"5": 1}}, 0, "content: Loo\n"),
    ],
)
async def test_a_replay_script_gives_the_same_reply_and_fails_if_a_call_is_wrong(
    sqlite, tmp_path, baton, fields, status, words
):
    async with LocalGraph(scripted_model(), store=sqlite, recorder={"sample": 1}) as graph:
        reply, script = await ask(graph, "chat", **fields), tmp_path / "script.jsonl"
        code, shown = await baton(graph, "explain", reply["id"], "--script", script)
    assert (code, graph.last_prompt() in shown, "<think>Two calls.</think>" in shown, words in shown) == (
        0,
        True,
        True,
        True,
    )
    code, shown = await baton(None, "replay", script)
    assert (code, words in shown) == (status, True), shown
    replaying = LocalGraph(load(**scripted_settings(script=str(script))))
    again = await replaying.post("/v1/chat/completions", **json.loads(script.read_text().splitlines()[0])["request"])
    assert again["choices"] == reply["choices"]


async def test_the_commands_print_usage_and_name_what_is_wrong(sqlite, tmp_path, baton):
    async with shared_graph(store=sqlite, recorder={"sample": 1}) as graph:
        replies = [await using(graph, key).chat("\x1b[2J hello") for key in ("red", "blue")]
        del graph.http.headers["x-api-key"]
        tokens = replies[0]["usage"]["prompt_tokens"]
        _, table = await baton(graph, "usage", "--api-key", "ops")
        assert [line.split()[:3] for line in table.splitlines()] == [
            ["key", "model", "requests"],
            ["blue", "m", "1"],
            ["red", "m", "1"],
            ["total", "2", str(2 * tokens)],
        ]
        assert f"\r\nred,m,1,{tokens}," in (await baton(graph, "usage", "--api-key", "red", "--csv"))[1]
        assert "\\x1b[2J hello" in (await baton(graph, "explain", replies[0]["id"], "--api-key", "red"))[1]
        (tmp_path / "other").write_text('{"when": "a", "output": "b"}')
        for arguments, words in (
            (["usage"], "BATON_API_KEY"),
            (["usage", "--api-key", "red", "--start", "soon"], "`start`"),
            (["explain", replies[0]["id"], "--api-key", "blue"], "no recording"),
            (["replay", tmp_path / "other"], "Line 1"),
            (["replay", tmp_path / "missing"], "cannot be read"),
        ):
            status, shown = await baton(graph, *arguments)
            assert (status, words in shown) == (1, True), shown
