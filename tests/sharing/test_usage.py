"""The usage in the store equals that of the replies."""

import asyncio
import csv
import io
import os
from collections import Counter

import pytest

from deployments.contracts.events import Usage
from serve_app.runs import manager
from serve_app.store import ledger, spool, usage
from serve_app.telemetry import by_key
from tests.support.local import until
from tests.support.metrics import total
from tests.support.scripted import scripted_model
from tests.support.stores import cut_off, settled
from tests.support.teams import shared_graph, using
from tests.support.usage import counts_of

LONG = "ebb and flow " * 200 + "hello"


def model(name="m", **engine_args):
    return scripted_model(name, max_cached_tokens=50_000, **engine_args)


async def charged(graph, **query):
    [row] = (await graph.get("/v1/usage", by="", **query))["data"]
    return Counter(row)


def summed(*replies):
    summaries = [counts_of(r["compaction_usage"]) - Counter(requests=1) for r in replies if "compaction_usage" in r]
    return sum([counts_of(reply["usage"]) for reply in replies] + summaries, Counter())


async def test_it_equals_the_replies_on_every_api(store):
    async with shared_graph(model(f"used-{store[:3]}"), store=store) as graph:
        using(graph, "red")
        earlier = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "Ahoy."}]
        later = [*earlier, {"role": "user", "content": "hello"}]
        compacting = {"context_management": [{"type": "compaction", "compact_threshold": 100}], "max_output_tokens": 9}
        summary_request = {"context_management": {"edits": [{"type": "compact_20260112", "instructions": "hello"}]}}
        replies = [
            await graph.chat(LONG),
            await graph.chat(LONG, n=3),
            (await graph.chat(LONG, stream=True, stream_options={"include_usage": True}))[-1],
            await graph.complete([LONG, LONG, "x"], n=2, stop="tide"),
            await graph.message(LONG),
            await graph.message(LONG, max_tokens=0),
            await graph.message(later, **summary_request),
            await graph.respond(LONG),
            await graph.respond(LONG, generate=False),
            await graph.respond(later, **compacting),
            await graph.post("/v1/responses/compact", input=later),
            await settled(graph, (await graph.respond(LONG, background=True))["id"]),
            await settled(graph, (await graph.respond(later, background=True, **compacting))["id"]),
        ]
        await graph.chat(temperature=9, status=400)
        await graph.post("/tokenize", prompt=LONG)
        expected = summed(*replies)
        assert min(expected[name] for name in usage.COUNTS) > 0
        assert await charged(graph) == expected
        text = (await graph.http.get("/metrics")).text
        for kind in ("prompt", "cached", "output", "reasoning"):
            labels = {"key": "red", "model": graph.model.spec.name, "kind": kind}
            assert total(text, "baton_key_tokens_total", **labels) == expected[f"{kind}_tokens"]


@pytest.mark.parametrize("stage", ["Generate", "Postprocess"])
async def test_a_moved_reply_counts_once(sqlite, stage):
    async with shared_graph(model(step_ms=2), store=sqlite) as graph:
        first = await using(graph, "red").chat(LONG)
        steps, running = graph.generator._steps, asyncio.create_task(graph.chat(LONG + " Sing."))
        await until(lambda: graph.generator._steps > steps + 20)
        graph.cut(stage)
        assert (moved := await running)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert await charged(graph) == summed(first, moved)


async def test_cancelled_deleted_and_handed_over_responses_count(store, monkeypatch):
    monkeypatch.setattr(manager, "SWEEP_S", 0.05)
    async with shared_graph(model(step_ms=2), store=store) as graph:
        replies = [await using(graph, "red").respond(LONG)]

        async def begun(**fields):
            steps, running = graph.generator._steps, asyncio.create_task(graph.respond(LONG + " Sing.", **fields))
            await until(lambda: graph.generator._steps > steps + 120)
            return running

        cancelled = (await (await begun(background=True)))["id"]
        replies.append(await graph.post(f"/v1/responses/{cancelled}/cancel"))
        left = await begun(stream=True)
        [left_id] = graph.state.manager._leases.leased
        left.cancel()
        replies.append(await settled(graph, left_id))
        for reply in replies[1:]:
            counts = counts_of(reply["usage"])
            assert (reply["status"], counts["cached_tokens"] > 0, counts["output_tokens"] > 0) == (
                "cancelled",
                True,
                True,
            )
        handed = (await (await begun(background=True)))["id"]
    async with shared_graph(model(step_ms=2), store=store) as graph:
        replies.append(await settled(using(graph, "red"), handed))
        assert await charged(graph) == summed(*replies)
        deleted = (await (await begun(background=True)))["id"]
        await graph.http.delete(f"/v1/responses/{deleted}")
        assert (await charged(graph) - summed(*replies))["requests"] == 1


async def test_a_killed_replicas_usage_is_saved_by_the_next_and_only_once(store, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "SAVE_S", 0.01)
    monkeypatch.setattr(spool, "_REWRITE_BYTES", 100)
    settings = {"store": store, "spool_folder": tmp_path / "spool"}
    async with shared_graph(**settings) as killed, shared_graph(**settings) as other:
        replies = [await using(killed, "red").chat()]
        await killed.services.ledger.save()
        with cut_off(killed):
            replies += [await killed.chat() for _ in range(3)]
            await asyncio.sleep(0.2)
            assert await charged(using(other, "red")) == summed(replies[0])
            own, killed.services.ledger._spool = killed.services.ledger._spool, None
            os.write(own._file, b'\n[1800000000,"re')
            os.close(own._file)
            await until(lambda: not own._path.exists())
            assert await charged(other) == summed(*replies)
        assert await charged(killed) == summed(*replies)
    assert list((tmp_path / "spool").iterdir()) == []


async def test_a_key_reads_its_own_usage_and_an_admin_all(store, monkeypatch):
    async with shared_graph(store=store) as graph:
        for hour, key, name in ((0, "red", "m"), (1, "red", "=cmd()"), (1, "blue", "m"), (24, "red", "m")):
            monkeypatch.setattr(ledger, "this_hour", lambda hour=hour: 1_767_225_600 + hour * 3600)
            graph.services.ledger.charge(key, name, 1, Usage(2**33, 3, 2, 1))
            await graph.services.ledger.save()

        async def rows(key, /, **query):
            found = await using(graph, key).get("/v1/usage", **{"start": "2026-01-01"} | query)
            return [tuple(row.values())[:-4] for row in found["data"]]

        assert await rows("blue") == [("2026-01-01T01:00:00Z", "blue", "m", 1)]
        assert await rows("red", by="day") == [("2026-01-01", 2), ("2026-01-02", 1)]
        assert await rows("ops", by="key", end="2026-01-02") == [("blue", 1), ("red", 2)]
        assert await rows("ops", by="model", key="red", start="2026-01-01T02:00+01:00") == [("=cmd()", 1), ("m", 1)]
        table = (await graph.http.get("/v1/usage?start=2026-01-01&by=model&format=csv")).text
        assert list(csv.reader(io.StringIO(table)))[:2] == [
            ["model", *usage.COUNTS],
            ["'=cmd()", "1", str(2**33), "3", "2", "1"],
        ]
        await using(graph, "red").get("/v1/usage", 403, key="blue")
        for wrong in ({"by": "team"}, {"start": "soon"}, {"model": "\0"}):
            assert (await graph.get("/v1/usage", 400, **wrong))["error"]["param"].startswith(*wrong)


async def test_the_metrics_have_few_names_and_show_a_key_only_its_own(monkeypatch):
    monkeypatch.setattr(by_key, "_names", set())
    monkeypatch.setattr(by_key, "MAX_NAMES", 2)
    graph = shared_graph(scripted_model("few"))
    for key in ("red", "blue", "ops"):
        await using(graph, key).chat()
    for key, seen in (("ops", [True, True, False, True]), ("red", [True, False, False, False])):
        text = (await using(graph, key).http.get("/metrics")).text
        names = ("red", "blue", "ops", by_key.OTHERS)
        assert [total(text, "baton_key_tokens_total", key=name, model="few") > 0 for name in names] == seen
