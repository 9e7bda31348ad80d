import json
import logging
import re

import pytest

from serve_app.cli import main
from serve_app.planning import planner, simulation
from serve_app.planning.engine import USUAL_PROMPT, Timing
from serve_app.planning.logs import logged_conversations
from serve_app.planning.traffic import Exchange
from tests.support.local import LocalGraph
from tests.support.models import load


def logged(at, conversation="1", model="m", **more):
    fields = {"id": "x", "at": at, "method": "POST", "path": "/", "model": model, "conversation": conversation}
    return "request " + json.dumps(fields | {"prompt_tokens": 900, "output_tokens": 9, "ms": 2000} | more)


def test_twice_the_cache_needs_about_half_the_replicas(capsys, monkeypatch):
    monkeypatch.setattr(planner, "_SEEDS", 1)
    monkeypatch.setattr(simulation, "WARM_UP_S", 100)
    monkeypatch.setattr(simulation, "MEASURED_S", 400)
    replicas = []
    for kv_tokens in ("800,000", "1600000"):
        assert main(["plan", "--agents", "200", "--kv-tokens", kv_tokens, "--max-pause-s", "10"]) == 0
        replicas.append(int(re.search(r"Plan (\d+) replicas for 200 agents", capsys.readouterr().out)[1]))
    assert 9 <= replicas[1] <= 16
    assert 1.5 < replicas[0] / replicas[1] < 3


def test_the_speeds_are_those_of_a_lone_request():
    timing = Timing().with_speeds(10_000, 50)
    assert timing.prefill + timing.prefill_context * USUAL_PROMPT / 2 == pytest.approx(1 / 10_000)
    assert timing.step + timing.context * USUAL_PROMPT == pytest.approx(1 / 50)


async def test_a_servers_own_log_gives_its_conversations(tmp_path, caplog):
    graph = LocalGraph(load(engine_args={"max_cached_tokens": 100_000}))
    with caplog.at_level(logging.INFO, "ray.serve"):
        for first, length in ((1, 320), (2, 64), (1, 400)):
            await graph.complete([first] * length, max_tokens=3)
    (file := tmp_path / "ingress.log").write_text(caplog.text)
    found = [[exchange[:3] for exchange in trace] for trace in logged_conversations([file], None)]
    assert found == [[(320, 0, 3), (400, 320, 3)], [(64, 0, 3)]]


def test_logs_of_several_replicas_in_any_encoding_are_merged_and_the_servers_time_is_no_pause(tmp_path):
    one, other = tmp_path / "one.log", tmp_path / "other.log"
    lines = ["INFO -- " + logged(107, shared_tokens=800), "Started.", logged(1, model="other"), logged(1)[:40]]
    one.write_bytes("\r\n".join(lines).encode("utf-8-sig") + b"\xff")
    other.write_text(json.dumps({"levelname": "INFO", "message": logged(100)}) + "\n\n")
    assert logged_conversations([one, other], "m") == [[Exchange(900, 0, 9, 5), Exchange(900, 800, 9, 5)]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (None, "cannot be read: No such file"),
        ([logged(1, conversation="")], "no served request that names its `conversation`"),
        ([logged(1), logged(2, model="n")], "--model: m, n"),
        ([logged(1, prompt_tokens=5000)], "5,000 tokens, which is more than --kv-tokens"),
    ],
)
def test_a_log_that_cannot_be_used_is_refused_with_the_cause(tmp_path, capsys, lines, cause):
    if lines:
        (tmp_path / "log").write_text("\n".join(lines))
    assert main(["plan", "--agents", "1", "--kv-tokens", "1000", "--log", str(tmp_path / "log")]) == 1
    assert cause in capsys.readouterr().err
