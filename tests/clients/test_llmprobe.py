"""A third party's conformance suite, on real weights."""

import json

import pytest

from tests.clients.conftest import INSTALLED, KEY

_CACHED = "It wants cached tokens to be a part of `input_tokens`. In Anthropic's API they are not."
EXPECTED_FAILURES = {
    "messages-usage-cached-bound": _CACHED,
    "messages-cache-bound": _CACHED,
    "messages-cache-prefix-bound": _CACHED,
    "messages-stop-reason": "The model writes 'Beta', which is not the stop sequence 'beta'. The check ignores case.",
}


@pytest.mark.timeout(0)
def test_no_must_fails(server, run):
    options = ["--model", "smol", "--api-key", KEY, "--full", "--no-bench", "--no-save", "--timeout", "600", "--json"]
    # It exits with 1 if a MUST failed, and with 2 if the server died.
    report = run("llmprobe", f"{server.url}/v1", *options, statuses=(0, 1), timeout=7200)
    (INSTALLED / "llmprobe.json").write_text(report)
    conformance = json.loads(report)["conformance"]
    print(f"llmprobe: {conformance['passed']} of {conformance['total']} MUST checks passed.")
    failed = {
        failure["id"]: failure["message"]
        for result in conformance["results"]
        for failure in result["failures"]
        if failure["severity"] == "MUST"
    }
    assert {key: message for key, message in failed.items() if key not in EXPECTED_FAILURES} == {}
    assert conformance["passed"] > 200
