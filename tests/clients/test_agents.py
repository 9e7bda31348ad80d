import json
import re

import httpx2
import pytest

from tests.clients import long_session
from tests.clients.conftest import KEY, QWEN35
from tests.clients.speech import ANSWER
from tests.support.models import KIMI, load, reference

QUIET_CODEX = """\
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none" }
features.plugins = false
features.remote_plugin = false
features.apps = false
features.daemon_auto_start = false
features.daemon_updates = false
"""
QUIET_CLAUDE = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1"
CHANGE_THE_OUTPUT = {
    ("LangChain", 2): "drops the reasoning",
    ("pydantic-ai", 0): "writes the arguments again without spaces",
    ("pydantic-ai", 1): "writes the arguments again without spaces",
}


def test_curl(documented, run):
    assert run("bash", "-ec", documented("curl")).count('"Ahoy."') == 3


def codex(run, home, config, task):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(QUIET_CODEX + config)
    options = ["--strict-config", "--skip-git-repo-check", "--ephemeral", "--json", "-s", "workspace-write"]
    events = list(map(json.loads, run("codex", "exec", *options, task).splitlines()))
    assert events[-1]["type"] == "turn.completed"
    return [event["item"] for event in events if event["type"] == "item.completed"]


def test_codex_patches_a_file_and_runs_a_command(documented, run, turns, tmp_path):
    (tmp_path / "tides.txt").write_text("Brest 11:40\n")
    with turns(3, warms_up=True):
        items = codex(run, tmp_path, documented("Codex"), "Correct the tide table.")
    assert [item["type"] for item in items if item["type"] != "reasoning"] == [
        "file_change",
        "command_execution",
        "agent_message",
    ]
    assert items[-1]["text"] == "Corrected."
    assert [(tmp_path / name).read_text() for name in ("tides.txt", "loud.txt")] == ["Brest 12:55\n", "BREST 12:55\n"]


def test_codex_uses_a_websocket(documented, run, server, tmp_path):
    start = len(server.requests())
    items = codex(run, tmp_path, documented("Codex"), "Say ahoy.")
    assert [item.get("text") for item in items if item["type"] != "reasoning"] == ["Ahoy."]
    server.wait_for(lambda: any(line["status"] == 101 for line in server.requests()[start:]), 10)


@pytest.mark.parametrize("model", ["qwen3.5", "gpt-oss"])
@pytest.mark.parametrize("client", ["over HTTP", "over a WebSocket", "as Claude Code"])
def test_a_long_session_has_no_error_and_stays_cached(documented, run, server, tmp_path, model, client):
    if model == "qwen3.5":
        reference(QWEN35)
    start, is_qwen = len(server.requests()), model == "qwen3.5"
    if client == "as Claude Code":
        compacting = f"CLAUDE_AUTOCOMPACT_PCT_OVERRIDE={28 if is_qwen else 26}"
        command = f"{QUIET_CLAUDE} {compacting} claude --allowedTools Read,Agent -p 'Read the claude log.'"
        answer = run("bash", "-ec", documented("Claude Code") + command).strip()
    else:
        # With Baton's catalogue, Codex would know that the model reads no images, and send none.
        config = re.sub("model_catalog_url.*", "", documented("Codex"))
        config = config.replace("websockets = true", f"websockets = {str(client != 'over HTTP').lower()}")
        settings = f"features.multi_agent_v2 = true\nmodel_auto_compact_token_limit = {26000 if is_qwen else 21000}\n"
        answer = codex(run, tmp_path, settings + config, "Read the codex log.")[-1]["text"]
    lines = server.requests()[start:]
    turns = [line for line in lines if "prompt_ids" in line]
    assert [line for line in lines if line["status"] not in (101, 200) or "error" in line] == []
    assert (answer, len(turns) >= long_session.TURNS) == (long_session.ANSWER, True)
    if client == "over a WebSocket":
        server.wait_for(lambda: any(line["status"] == 101 for line in server.requests()[start:]), 10)

    def text(turn):
        reply = httpx2.post(
            f"{server.url}/detokenize",
            headers={"x-api-key": KEY},
            json={"model": model, "tokens": turn["prompt_ids"][0]},
        )
        return reply.json()["prompt"]

    longest, last = text(max(turns, key=lambda turn: turn["prompt_tokens"])), text(turns[-1])
    assert all(sign in longest for sign in ("An image was left out here", "There are nine", "page 1."))
    assert ("read up to the long page" in last, "page 1." in last) == (True, False)
    cached = sum(turn.get("cached_tokens", 0) for turn in turns) / sum(turn["prompt_tokens"] for turn in turns)
    print(f"{model} {client}: {len(turns)} turns, {cached:.3f} cached")
    assert cached >= 0.9


def test_claude_code_answers_from_a_file(documented, run, turns):
    command = f"{QUIET_CLAUDE} claude --output-format json --allowedTools Read -p 'What do my notes say?'"
    with turns(2):
        result = json.loads(run("bash", "-ec", documented("Claude Code") + command))
    assert (result["is_error"], result["result"]) == (False, "Be there at dawn.")


@pytest.mark.parametrize("model", ["kimi"])
@pytest.mark.parametrize("client", ["Claude Code", "Codex"])
def test_a_picture_gets_from_the_disk_to_the_model(documented, run, turns, server, tmp_path, model, client):
    reference(KIMI)
    with turns(2, warms_up=client == "Codex"):
        if client == "Codex":
            answer = codex(run, tmp_path, documented(client), "View the portrait.")[-1]["text"]
        else:
            command = f"{QUIET_CLAUDE} claude --allowedTools Read -p 'Read the portrait.'"
            answer = run("bash", "-ec", documented(client) + command).strip()
    [prompt] = [line for line in server.requests() if "prompt_ids" in line][-1]["prompt_ids"]
    placeholder = load(reference(KIMI)).tokenizer.added["<|media_pad|>"]
    assert (answer, prompt.count(placeholder)) == ("An admiral.", 19 * 22)  # 512 by 600 pixels, in squares of 28.


@pytest.mark.parametrize(
    ("heading", "alternative"),
    [
        ("OpenAI SDK", 0),
        ("Anthropic SDK", 0),
        *[("OpenAI Agents SDK", number) for number in range(2)],
        *[(heading, number) for heading in ("LangChain", "pydantic-ai") for number in range(3)],
    ],
)
def test_a_two_round_tool_loop(documented, run, turns, heading, alternative):
    code = documented(heading)
    for _ in range(alternative):
        assert "# model = " in code
        code = code.replace("# model = ", "model = ", 1)
    with turns(3, replays_output=(heading, alternative) not in CHANGE_THE_OUTPUT):
        assert run("python", "-c", code) == ANSWER + "\n"


@pytest.mark.parametrize("model", ["smol"])
def test_langchain_answers_from_documents(documented, run, server, model):
    start = len(server.requests())
    assert "9:15" in run("python", "-c", documented("LangChain", "embeddings.md"))
    server.wait_for(lambda: len(server.requests()) >= start + 4, 10)
    assert [line["model"] for line in server.requests()[start:]] == ["embedder", "embedder", "ranker", "smol"]
