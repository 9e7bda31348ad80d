import json

import pytest

from tests.clients.speech import ANSWER

QUIET_CODEX = """\
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none" }
features = { plugins = false, remote_plugin = false, apps = false, daemon_auto_start = false, daemon_updates = false }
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
    with turns(3):
        items = codex(run, tmp_path, documented("Codex"), "Correct the tide table.")
    assert [item["type"] for item in items if item["type"] != "reasoning"] == [
        "file_change",
        "command_execution",
        "agent_message",
    ]
    assert items[-1]["text"] == "Corrected."
    assert [(tmp_path / name).read_text() for name in ("tides.txt", "loud.txt")] == ["Brest 12:55\n", "BREST 12:55\n"]


def test_codex_falls_back_from_a_websocket_at_once(documented, run, server, tmp_path):
    start = len(server.requests())
    items = codex(run, tmp_path, documented("Codex") + "supports_websockets = true\n", "Say ahoy.")
    assert [item.get("text") for item in items if item["type"] != "reasoning"] == ["Ahoy."]
    statuses = [line["status"] for line in server.requests()[start:] if line["path"] == "/v1/responses"]
    assert statuses == [426, 200]


def test_claude_code_answers_from_a_file(documented, run, turns):
    command = f"{QUIET_CLAUDE} claude --output-format json --allowedTools Read -p 'What do my notes say?'"
    with turns(2):
        result = json.loads(run("bash", "-ec", documented("Claude Code") + command))
    assert (result["is_error"], result["result"]) == (False, "Be there at dawn.")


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
