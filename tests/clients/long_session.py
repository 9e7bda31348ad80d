"""A scripted session of 30 turns: the model reads pages, looks at a screenshot, starts a sub-agent and is compacted."""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

TURNS = 30
SCREENSHOT_AFTER, SUB_AGENT_AFTER, COMPACTION_AFTER = 6, 12, 24
LAST_PAGE = TURNS - 3
"""The screenshot, the sub-agent and the answer take the other turns."""
ANSWER = "The log is read."
_WORDS = [
    "tide",
    "ebb",
    "flood",
    "buoy",
    "quay",
    "berth",
    "fog",
    "gale",
    "ferry",
    "lock",
    "chart",
    "depth",
    "anchor",
    "pilot",
    "north",
    "south",
]


class Agent(NamedTuple):
    name: str
    read: Callable
    look: Callable
    sub_agent: list
    """The calls that start it and wait for it. Each but the first comes with the text that it follows."""
    asks_for_summary: str


AGENTS = [
    Agent(
        "codex",
        lambda path: ("exec_command", {"cmd": f"cat {path}"}),
        lambda path: ("view_image", {"path": path}),
        [
            (
                None,
                "collaboration__spawn_agent",
                {"task_name": "buoys", "message": "Count the codex buoys.", "fork_turns": "none"},
            ),
            ('"/root/buoys"', "collaboration__wait_agent", {}),
        ],
        "Write that summary now",
    ),
    Agent(
        "claude",
        lambda path: ("Read", {"file_path": path}),
        lambda path: ("Read", {"file_path": path}),
        [
            (
                None,
                "Agent",
                {"description": "Count buoys", "prompt": "Count the claude buoys.", "run_in_background": False},
            )
        ],
        "create a detailed summary",
    ),
]


def write_pages(folder):
    """A page adds about 700 tokens, as a real agent's turn does. One is long, so that the compaction follows it."""
    chance = random.Random(0)
    for agent in AGENTS:
        for number in range(1, LAST_PAGE + 1):
            lines = [" ".join(chance.choices(_WORDS, k=40)) for _ in range(60 if number == COMPACTION_AFTER else 11)]
            (folder / f"{agent.name}-{number}.txt").write_text(
                "\n".join([*lines, f"End of {agent.name} page {number}."])
            )
        Image.new("RGB", (64, 64), "navy").save(folder / f"{agent.name}-screen.png")


def script(speak, folder):
    """Each line waits for text that only the step before it can bring."""
    lines = []

    def calls(when, name, arguments):
        lines.append({"when": when, "output": speak(f"Next is {name}.", "", name, arguments, 0)})

    def says(when, text):
        lines.append({"when": when, "output": speak("That is all.", text, "", {}, 0)})

    for agent in AGENTS:
        when = f"Read the {agent.name} log."
        for number in range(1, LAST_PAGE + 1):
            calls(when, *agent.read(str(folder / f"{agent.name}-{number}.txt")))
            when = f"End of {agent.name} page {number}."
            if number == SCREENSHOT_AFTER:
                calls(when, *agent.look(str(folder / f"{agent.name}-screen.png")))
                when = f"{agent.name}-screen.png"
            elif number == SUB_AGENT_AFTER:
                for follows, name, arguments in agent.sub_agent:
                    calls(follows or when, name, arguments)
                says(f"Count the {agent.name} buoys.", when := f"There are nine {agent.name} buoys.")
            elif number == COMPACTION_AFTER:
                says(agent.asks_for_summary, when := f"The {agent.name} log is read up to the long page.")
        says(when, ANSWER)
    return lines


def qwen35(thought, text, name, arguments, _):
    values = {key: value if isinstance(value, str | bool) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"{thought}\n</think>\n\n" + (
        text or f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    )
