"""`baton plan` prints how many replicas a number of agents needs. It needs neither Ray nor a model."""

import argparse
import math
import statistics

from deployments.contracts.capacity import Capacity
from deployments.contracts.errors import SettingsError
from serve_app.planning.engine import Timing
from serve_app.planning.logs import logged_conversations
from serve_app.planning.planner import MAX_AGENTS, WAITING, Planner
from serve_app.planning.traffic import Trace, coding_agents, with_pauses_up_to

_BATCH_TOKENS = 8192
_LOADS = (0.5, 1, 1.5, 2, 3)


def _describe(traces: list[Trace]) -> str:
    exchanges = [exchange for trace in traces for exchange in trace]
    prompt, _, output, pause_s = (statistics.median(column) for column in zip(*exchanges, strict=True))
    new = statistics.median(exchange.prompt - exchange.shared for exchange in exchanges)
    return (
        f"{len(traces):,} conversations with {len(exchanges):,} turns. The median turn has {prompt:,.0f} tokens in, "
        f"{new:,.0f} of them new, {output:,.0f} out, and a pause of {pause_s:.1f} s."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plan(options: argparse.Namespace) -> None:
    traces = logged_conversations(options.log, options.model) if options.log else coding_agents()
    traces = with_pauses_up_to(options.max_pause_s, traces)
    if (longest := max(exchange.prompt for trace in traces for exchange in trace)) > options.kv_tokens:
        raise SettingsError(f"The longest prompt has {longest:,} tokens, which is more than --kv-tokens.")
    print(f"Traffic: {'the log' if options.log else 'a coding agent'}, {_describe(traces)}", flush=True)
    timing = Timing().with_speeds(options.prefill_tokens_per_s, options.decode_tokens_per_s)
    planner = Planner(traces, Capacity(options.kv_tokens, _BATCH_TOKENS), timing, options.max_hold_s)
    each = planner.agents_served_well()
    replica_counts = sorted({math.ceil(options.agents / each / load) for load in _LOADS}, reverse=True)
    print("\nreplicas  agents each  output tokens/s  turns/h each  cache hits  waiting  first token p50      p99")
    for replicas in replica_counts:
        if (agents := math.ceil(options.agents / replicas)) <= MAX_AGENTS:
            row = planner.forecast(agents)
            print(
                f"{replicas:8,} {agents:12,} {row.tokens_per_s / agents * options.agents:16,.0f} "
                f"{row.turns_per_agent_hour:13,.0f} {row.hits:11.2f} {row.waiting:8.0%} "
                f"{row.first_token_p50_s:14.1f} s {row.first_token_p99_s:6.1f} s",
                flush=True,
            )
    if planner.forecast(each).waiting > WAITING:
        print(f"\nEven one agent waits for over {WAITING:.0%} of its time, so more replicas cannot prevent that.")
    else:
        print(f"\nOne replica serves {_counted(each, 'agent')} with at most {WAITING:.0%} of their time spent waiting.")
    print(f"Plan {_counted(math.ceil(options.agents / each), 'replica')} for {_counted(options.agents, 'agent')}.")
    print("These figures are simulated: Baton's scheduler on a model of vLLM with the given speeds.")
