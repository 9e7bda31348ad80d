"""What the log, the timings and the metrics make of a hold. The tests play Generate's part themselves."""

import asyncio
import json
import logging
import time

import pytest

from deployments.contracts.errors import EngineDead
from deployments.contracts.steps import Accepted, Step
from serve_app.recording import destination
from serve_app.runs import leases
from serve_app.store.records import Progress
from tests.support.local import LocalGraph, until
from tests.support.metrics import total
from tests.support.scripted import scripted_model
from tests.support.stores import settled


class Played:
    """A graph whose calls to Generate wait in `calls`, each as its prompt, its `send` and the future that ends it."""

    def __init__(self, name="m", **settings):
        self.graph, self.calls = LocalGraph(scripted_model(name), **settings), []
        self.graph.generator.generate = self._generate

    async def _generate(self, prompt, send):
        self.calls.append((prompt, send, ended := asyncio.Future()))
        await ended

    async def call(self, index):
        await until(lambda: len(self.calls) > index)
        return self.calls[index]


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(destination, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO, __name__)
    return lambda: [json.loads(record.args[0]) for record in caplog.records if record.name == __name__]


@pytest.mark.parametrize(("is_held", "held_ms"), [(True, 30), (False, 30), (True, 0), (False, 0)])
async def test_the_hold_is_a_stage_and_no_part_of_prefill(is_held, held_ms, lines):
    played, began = Played(name := f"held-{is_held}-{held_ms}"), time.time()
    asking = asyncio.create_task(played.graph.chat(return_timings=True))
    _, send, _ = await played.call(0)
    send(Accepted("r", is_held, "c1", 64))
    await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)
    send(Step(0, [7], "length", held_ms=held_ms))
    timings, [line] = (await asking)["timings"], lines()
    assert timings.get("held") == line["stage_ms"].get("held") == (held_ms or None)
    stages = sum(ms for stage, ms in line["stage_ms"].items() if stage != "postprocess")
    assert (timings["prefill"] > 15, stages) == (True, pytest.approx(line["ms"], abs=15))
    assert (line["conversation"], line["shared_tokens"], line["output_tokens"]) == ("c1", 64, 1)
    assert began - 0.001 <= line["at"] <= time.time() - 0.05
    text = (await played.graph.http.get("/metrics")).text
    whole, unheld = (total(text, f"baton_{x}time_to_first_token_seconds_sum", model=name) for x in ("", "unheld_"))
    held = total(text, "baton_stage_seconds_sum", model=name, stage="held")
    assert held == pytest.approx(whole - unheld) == pytest.approx(held_ms / 1000)


async def test_a_request_that_is_cancelled_while_held_shows_its_wait(lines):
    played = Played()
    asking = asyncio.create_task(played.graph.chat())
    (await played.call(0))[1](Accepted("r", True))
    await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)
    asking.cancel()
    await until(lines)
    [line] = lines()
    assert (line["status"], line["stage_ms"]["held"] > 40) == (499, True)
    assert not {"prefill", "conversation", "shared_tokens"} & {*line, *line["stage_ms"]}


async def test_calls_for_single_choices_are_logged_as_the_first_and_their_holds_count_once(lines):
    played = Played()
    asking = asyncio.create_task(played.graph.complete([[5] * 70, [6] * 70], n=2, stop="never"))
    await played.call(3)
    assert [bool(prompt.affinity.packed_hashes) for prompt, _, _ in played.calls] == [True, True, False, False]
    for choice, (_, send, _) in enumerate(played.calls):
        send(Accepted("r", True, f"c{choice}"))
    await asyncio.sleep(0.02)
    await asyncio.sleep(0.3)
    for choice, (_, send, _) in enumerate(played.calls):
        send(Step(choice, [7], "length", held_ms=100))
    await asking
    [line] = lines()
    assert (line["conversation"], line["stage_ms"]["prefill"] > 190) == ("c0", True)


@pytest.mark.parametrize("stage", ["Generate", "Postprocess"])
async def test_a_call_that_is_made_again_says_how_long_it_has_waited_for_its_first_token(stage):
    played = Played()
    asking = asyncio.create_task(played.graph.chat())
    for index, items in enumerate([[], [], [Step(0, [7])]]):
        _, send, ended = await played.call(index)
        for item in (Accepted("r", True), *items):
            send(item)
        await asyncio.sleep(0.02)
        ended.set_exception(EngineDead("It died.")) if stage == "Generate" else played.graph.cut(stage)
    await played.call(3)
    asking.cancel()
    first, second, third, resumed = (prompt.affinity.waited_s for prompt, _, _ in played.calls)
    assert (first, resumed) == (None, None)
    assert 0.02 < second < third - 0.02


@pytest.mark.parametrize("stage", ["Generate", "Postprocess"])
async def test_a_hold_that_a_lost_replica_cut_short_is_not_taken_for_prefill(stage):
    played = Played()
    asking = asyncio.create_task(played.graph.chat(return_timings=True))
    (await played.call(0))[1](Accepted("r", True))
    await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)
    played.graph.cut(stage)
    _, send, _ = await played.call(1)
    send(Accepted("other"))
    send(Step(0, [7], "length"))
    assert (await asking)["timings"]["held"] > 40


@pytest.mark.parametrize(("keys", "owner"), [(["pilot=high-water"], "pilot"), ([], None)])
async def test_every_prompt_names_its_key(keys, owner, sqlite):
    async with LocalGraph(scripted_model(), keys=keys, store=sqlite) as graph:
        graph.http.headers["x-api-key"] = "high-water"
        for ask in (graph.chat, graph.complete, graph.message, graph.respond):
            await ask()
        await graph.respond(background=True, stream=True)
    assert [prompt.affinity.owner for prompt in graph.prompts] == [owner] * 5


async def test_a_run_that_is_taken_over_keeps_its_key(sqlite):
    played = Played(keys=["pilot=high-water"], store=sqlite)
    async with played.graph as one, LocalGraph(scripted_model(), keys=["pilot=high-water"], store=sqlite) as other:
        one.http.headers["x-api-key"] = "high-water"
        await one.respond(background=True)
        await played.call(0)
        await one.state.manager.close()
        await until(lambda: other.prompts)
    assert other.prompts[0].affinity.owner == "pilot"


async def test_a_background_run_is_not_taken_for_stalled_within_its_models_longest_hold(sqlite):
    played = Played(store=sqlite)
    async with played.graph as graph:
        response_id = (await graph.respond(background=True))["id"]
        (await played.call(0))[1](Accepted("r", True))
        leased = graph.state.manager._leases.leased[response_id]
        await until(lambda: leased.run.writer.status == "in_progress")
        for seconds, is_stopped in ((leases.STALL_S + 120, False), (121, True)):
            leased.run.progressed_at -= seconds
            await graph.state.manager._leases._advance([(leased, Progress(leased.lease))])
            assert (leased.run._stop is not None) == is_stopped
        assert "no token for 34 minutes" in (await settled(graph, response_id))["error"]["message"]
