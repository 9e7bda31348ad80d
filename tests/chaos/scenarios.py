"""Each scenario gives whether its target was met, and what was measured."""

import asyncio
import json
import random
import statistics
import time
import urllib.request
from contextlib import asynccontextmanager

import psutil

from tests.chaos.agents import agents_script, make_agents
from tests.chaos.traffic import Heard, Outcome, script, session, stream, streams, undisturbed
from tests.support.cluster import Cluster, front_application, model_application
from tests.support.metrics import total
from tests.support.models import smol_weights, write_script
from tests.support.scripted import TEMPLATE

SHARED = ("Ingress", "Preprocess", "Postprocess")


class Arena(Cluster):
    """Two replicas of Generate and of Postprocess, on the replay engine."""

    def __init__(self, folder, users, verses):
        super().__init__(folder)
        self.users, self.agents = users, []
        self._script = write_script(folder / "script.jsonl", script(verses) + agents_script(verses))

    def deploy(self, *more, counts=(1, 1, 2, 2), version=1, **limits):
        stages = [{"name": name, "num_replicas": count} for name, count in zip(SHARED, counts, strict=False)]
        stages[0]["user_config"] = limits
        engine_args = {"script": self._script, "step_ms": 40, "max_model_len": 131_072}
        model = model_application(
            "m", family="qwen3", chat_template=TEMPLATE, engine_args=engine_args, max_waiting=500 + version
        )
        model["deployments"] = [{"name": "Generate-m", "num_replicas": counts[3]}]
        store = f"sqlite:///{self.folder}/store.db"
        self.write(front_application(stages, response_ttl_days=version, store=store), model, *more)
        self._counts = counts

    async def whole(self):
        names = (*SHARED, "Generate-m")
        await self.until(
            lambda: tuple(len(self.replicas(name)) for name in names) == self._counts and self.server.is_healthy()
        )

    def metric(self, name, **labels):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.server.url}/metrics", timeout=30) as response:
            return total(response.read().decode(), f"baton_{name}", **labels)

    def moves(self):
        logs = self.server.folder.glob("ray/session_latest/logs/serve/replica_*.log")
        return sum(file.read_text(errors="replace").count("A reply goes on elsewhere") for file in logs)

    def pids(self, name=""):
        return {replica["pid"] for replica in self.replicas(name)}

    def busiest(self, name):
        """The replica that has been there longest, and so holds replies."""
        return min(map(psutil.Process, self.pids(name)), key=psutil.Process.create_time)

    async def kill(self, *names):
        victims = list(map(self.busiest, names))
        for victim in victims:
            victim.kill()
        await self.until(lambda: not {victim.pid for victim in victims} & self.pids())

    def traffic(self):
        return streams(self.server.url, self.calm, self.users, self.agents)

    async def agents_turn(self, http, outcome):
        await asyncio.gather(*(agent.take_turn(http, outcome) for agent in self.agents))


@asynccontextmanager
async def arena(folder, users, verses, agents, history):
    """`history` is the tokens from which each agent's history grows."""
    made = Arena(folder, users, verses)
    made.deploy()
    # With the 1 s of the other tests, a busy machine's proxy may still use a replica's connections when it closes them.
    with made.start(nodes=1, env={"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "10"}):
        made.agents = make_agents(agents, history, verses)
        await made.whole()
        async with session(made.server.url) as http:
            beginning = (agent.begin(http) for agent in made.agents)
            made.calm, *_ = await asyncio.gather(undisturbed(made.server.url), *beginning)
        yield made


def _verdict(outcome):
    replies = f"{outcome.replies} replies ({outcome.agents_replies} to agents)"
    text = f"{len(outcome.wrong)} of {replies} failed or differ. Longest pause {outcome.pause_s:.1f} s."
    return outcome.agents_replies > 0 and not outcome.wrong, text + (f" {outcome.wrong[:3]}" if outcome.wrong else "")


def _drained_verdict(outcome, moved):
    """A replica that Serve stops must finish its replies. Resuming them elsewhere would hide that it did not."""
    is_met, text = _verdict(outcome)
    return is_met and not moved, f"{text} {moved} moves."


async def kills(arena, generate, postprocess, preprocess):
    """Preprocess dies together with some of the Generate replicas. Most agents are then past it, or between turns."""
    victims = [("Generate-m", "Preprocess")] * preprocess + [("Generate-m",)] * (generate - preprocess)
    victims += [("Postprocess",)] * postprocess
    random.Random(0).shuffle(victims)
    before = arena.moves()
    async with arena.traffic() as outcome:
        for names in victims:
            await arena.kill(*names)
            await arena.whole()
            await asyncio.sleep(1)
    (is_met, text), moved = _verdict(outcome), arena.moves() - before
    return is_met and moved > 0, f"{text} {moved} moves."


async def freeze(arena, waits_for_serve):
    async with arena.traffic() as outcome:
        victim = arena.busiest("Generate-m")
        victim.suspend()
        started = time.monotonic()
        await arena.until(lambda: not waits_for_serve or victim not in arena.server.processes())
        ended_s = time.monotonic() - started
    if not waits_for_serve:
        victim.resume()
    await arena.whole()
    is_met, text = _verdict(outcome)
    return is_met and outcome.pause_s > 5, f"{text} Serve ended the frozen process after {ended_s:.0f} s."


async def controller(arena):
    def controllers():
        return [p for p in arena.server.processes() if "".join(p.cmdline()[:1]).startswith("ray::ServeController")]

    async with arena.traffic() as outcome:
        [victim] = controllers()
        victim.kill()
        await arena.kill("Generate-m")
        await arena.until(lambda: controllers() not in ([], [victim]))
        await arena.whole()
    return _verdict(outcome)


async def update(arena):
    moves = arena.moves()
    async with arena.traffic() as outcome:
        old = arena.pids()
        arena.deploy(version=2)
        await arena.until(lambda: not old & {process.pid for process in arena.server.processes()}, 400)
        await arena.whole()
    return _drained_verdict(outcome, arena.moves() - moves)


async def scale_down(arena, version):
    """Each change of Ingress also reloads the proxy."""
    arena.deploy(counts=(2, 2, 2, 2), version=version)
    await arena.whole()
    moves = arena.moves()
    async with arena.traffic() as outcome:
        before = arena.pids()
        arena.deploy(counts=(1, 1, 1, 1), version=version)
        await arena.until(lambda: len(before & {process.pid for process in arena.server.processes()}) == 4)
    arena.deploy(version=version)
    await arena.whole()
    return _drained_verdict(outcome, arena.moves() - moves)


async def ingress(arena):
    """It dies between two turns of each agent, and in the middle of eight other replies."""
    outcome = Outcome()
    async with session(arena.server.url) as http:
        endless = asyncio.gather(
            *(stream(http, "/v1/completions", {"prompt": "x", "max_tokens": 8000}) for _ in range(8))
        )
        await arena.agents_turn(http, outcome)
        await arena.until(lambda: arena.metric("engine_requests") == 8)
        await arena.kill("Ingress")
        await endless
        await arena.whole()
        await asyncio.gather(arena.agents_turn(http, outcome), asyncio.sleep(4))
    deadline = time.monotonic() + 5  # The metric may still count the agents' replies.
    await arena.until(lambda: not arena.metric("engine_requests") or time.monotonic() > deadline)
    (is_met, text), left = _verdict(outcome), arena.metric("engine_requests")
    return is_met and not left, f"{left:.0f} of 8 engine slots were still held once it had been replaced. {text}"


async def real_weights(arena, version):
    arena.deploy(model_application("real", source=str(smol_weights()), engine="transformers"), version=version)
    await arena.until(lambda: arena.replicas("Generate-real"))
    await asyncio.sleep(4)
    properties = {
        "title": {"type": "string", "minLength": 20, "maxLength": 60},
        "port": {"enum": ["Brest", "Cork"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    }
    tool = {"name": "plan", "parameters": {"type": "object", "properties": properties, "required": list(properties)}}
    body = {
        "model": "real",
        "prompt": "Plan a voyage.",
        "tools": [{"function": tool}],
        "temperature": 0,
        "max_tokens": 200,
    }
    body["tool_choice"] = {"type": "function", "function": {"name": "plan"}}
    async with session(arena.server.url) as http:
        calm, heard = await stream(http, "/v1/chat/completions", body), Heard()
        victim = arena.busiest("Generate-real")
        running = asyncio.create_task(stream(http, "/v1/chat/completions", body, heard))
        while len(heard.text) < 15 and not running.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        victim.kill()
        await asyncio.sleep(1)
        landed = len(heard.text)
        await running
    arena.deploy(version=version)
    is_met = (
        heard.reply == calm.reply
        and 15 <= landed < len(calm.text)
        and json.loads(calm.text).keys() == properties.keys()
    )
    same = "equal" if heard.reply == calm.reply else "differ"
    return (
        is_met,
        f"Killed after {landed} of {len(calm.text)} characters. The arguments {same}. Pause {heard.pause_s:.0f} s.",
    )


async def overload(arena, version, capacity, seconds, slowest):
    arena.deploy(version=version, max_requests=capacity)
    await asyncio.sleep(3)

    async def phase(users):
        heard, until = [], time.monotonic() + seconds

        async def user():
            await asyncio.sleep(random.random())
            while time.monotonic() < until:
                heard.append(one := await stream(http, "/v1/completions", {"prompt": "x", "max_tokens": 50}))
                await asyncio.sleep(int(one.retry_after or 0))

        await asyncio.gather(*(user() for _ in range(users)))
        served = [one.seconds for one in heard if (one.status, one.endings) == (200, ["length"])]
        refused = [one.seconds for one in heard if (one.status, one.retry_after) == (503, "1")]
        return served, refused, len(heard) - len(served) - len(refused)

    async with session(arena.server.url) as http:
        (calm, _, _), (served, refused, others) = await phase(capacity), await phase(10 * capacity)
    arena.deploy(version=version)
    await asyncio.sleep(3)
    pace = statistics.median(served) / statistics.median(calm)
    return bool(refused) and not others and pace <= slowest, (
        f"{len(served)} served, {len(refused)} refused (median {statistics.median(refused) * 1000:.0f} ms), "
        f"{others} neither. The served took {pace:.2f} times as long as at capacity."
    )


async def soak(arena, count):
    chance, failed = random.Random(0), []

    async def load(requests):
        left = iter(range(requests))

        async def user():
            for _ in left:
                leaves = chance.random() < 0.1
                body = {"prompt": "ebb and flow " * 50, "max_tokens": 8000 if leaves else 3}
                asking = asyncio.create_task(stream(http, "/v1/chat/completions", body))
                await asyncio.wait([asking], timeout=chance.random() * 0.6 if leaves else None)
                if not asking.cancel() and asking.result().reply[:3:2] != (200, ["length"]):
                    failed.append(asking.result())

        await asyncio.gather(*(user() for _ in range(32)))
        await asyncio.sleep(7)
        return {pid: psutil.Process(pid).memory_info().rss for pid in arena.pids()}, arena.metric("tasks")

    async with session(arena.server.url) as http:
        (warm, warm_tasks), (end, end_tasks) = await load(count // 10), await load(count)
    growth, slots = max(end[pid] / warm[pid] for pid in warm) - 1, arena.metric("engine_requests")
    # Serve's own tasks come and go, and a leak would leave one for each client that left.
    is_met = not failed and not slots and warm_tasks > 0 and end_tasks - warm_tasks <= 5 and growth <= 0.1
    return is_met, (
        f"{len(failed)} failed{failed[:1] or ''}, {slots:.0f} engine slots left, "
        f"{end_tasks:.0f} tasks against {warm_tasks:.0f} when warm. "
        f"The most that a replica's memory grew: {growth:.1%}."
    )
