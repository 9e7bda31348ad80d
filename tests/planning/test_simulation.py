"""The scheduler against a model of the engine, on the built-in traffic. The benchmark measures the same on vLLM."""

import statistics

import pytest

from deployments.contracts.capacity import Capacity
from serve_app.planning.engine import Timing
from serve_app.planning.simulation import Simulation
from serve_app.planning.traffic import Exchange, coding_agents, with_pauses_up_to

AGENTS = with_pauses_up_to(10, coding_agents())


def run(agents, max_hold_s, traces=AGENTS, kv_tokens=2_237_040):
    return Simulation(traces, Capacity(kv_tokens, 8192), Timing(), max_hold_s).run(agents, seed=0)


def speed(outcome):
    return outcome.output_tokens / outcome.seconds


def test_the_built_in_traffic_has_a_coding_agents_medians():
    exchanges = [exchange for trace in AGENTS for exchange in trace]
    prompt, _, output, pause_s = map(statistics.median, zip(*exchanges, strict=True))
    new = statistics.median(exchange.prompt - exchange.shared for exchange in exchanges)
    assert (prompt, new, output, pause_s) == pytest.approx((85_000, 690, 213, 9), rel=0.1)


def test_past_the_cliff_holding_gives_several_times_the_tokens_within_the_bound_and_fairly():
    plain, held = run(46, 0), run(46, 240)
    assert speed(held) > 3 * speed(plain)
    assert 200 < held.longest_hold_s < 1.1 * 240
    admitted_s = [held.seconds - seconds for seconds in held.held_s]
    assert min(admitted_s) > statistics.median(admitted_s) / 2


def test_below_the_cliff_it_changes_nothing():
    plain, held = run(11, 0), run(11, 240)
    assert speed(held) == pytest.approx(speed(plain), rel=0.01)
    assert statistics.median(held.first_token_s) == pytest.approx(statistics.median(plain.first_token_s), rel=0.03)


def chats(tokens, turns, pause_s):
    def exchange(turn, spread):
        return Exchange(tokens + 300 * turn, (tokens + 300 * (turn - 1)) * (turn > 0), 200, pause_s * (0.5 + spread))

    return [[exchange(turn, (7 * turn + 3 * number) % 10 / 10) for turn in range(turns)] for number in range(10)]


@pytest.mark.parametrize(
    ("agents", "max_hold_s", "traces", "kv_tokens"),
    [
        pytest.param(88, 60, AGENTS, 2_237_040, id="a bound that prefills cannot keep"),
        pytest.param(40, 240, chats(20_000, 10, 15), 400_000, id="chats that are cheap to read again"),
        pytest.param(20, 240, chats(60_000, 1, 0), 400_000, id="prompts that are never continued"),
    ],
)
def test_it_does_no_worse_than_a_plain_queue(agents, max_hold_s, traces, kv_tokens):
    plain, held = (run(agents, bound, traces, kv_tokens) for bound in (0, max_hold_s))
    assert speed(held) > 0.96 * speed(plain)
    assert len(held.first_token_s) / held.seconds > 0.96 * len(plain.first_token_s) / plain.seconds
    assert held.longest_hold_s < 1.5 * max(plain.first_token_s)
