"""A third party's conformance suite, on real weights."""

import json

import pytest

from tests.clients.conftest import KEY

EXPECTED_FAILURES = {}


@pytest.mark.timeout(1500)
def test_no_must_fails(server, run):
    options = ["--full", "--no-bench", "--no-save", "--no-color", "--timeout", "120", "--json"]
    # It exits with 1 if a MUST failed, and with 2 if the server died.
    output = run(
        "llmprobe", f"{server.url}/v1", "--model", "smol", "--api-key", KEY, *options, statuses=(0, 1), timeout=1400
    )
    open("/tmp/llmprobe.json", "w").write(output)
    conformance = json.loads(output)["conformance"]
    print(f"llmprobe: {conformance['passed']} of {conformance['total']} MUST checks passed.")
    failed = {
        failure["id"]: failure["message"]
        for result in conformance["results"]
        for failure in result["failures"]
        if failure["severity"] == "MUST"
    }
    assert {key: message for key, message in failed.items() if key not in EXPECTED_FAILURES} == {}
