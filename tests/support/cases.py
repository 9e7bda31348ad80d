import json
from pathlib import Path

from deployments.generate.stop_tokens import end_token_ids

_FOLDER = Path(__file__).parents[1] / "cases"


def read_cases(name):
    return [json.loads(line) for line in (_FOLDER / name).read_bytes().splitlines()]


REQUESTS = read_cases("requests.jsonl")

OUTPUTS = read_cases("outputs.jsonl")


def played(case, model):
    """The token ids and the finish reason that an engine would give."""
    output = case["output"]
    if case["id"] == "kimi-runs-past-turn-end":
        output = output.partition("<|im_end|>")[0]  # The engine stops there.
    token_ids = model.tokenizer.encode(output)
    return (token_ids, "length") if case["ended"] == "length" else (token_ids + end_token_ids(model)[:1], "stop")


def check_parse(case, parsed):
    """`parsed` is a line as `baton parse` prints it."""
    expect, calls = case["expect"], list(parsed["tool_calls"])
    for key in ("reasoning", "content"):
        assert (parsed[key] or "").strip() == (expect[key] or "").strip()
    assert parsed["finish_reason"] == expect["finish_reason"]
    if "cut_call" in expect:
        assert calls.pop()["name"] == expect["cut_call"]
    assert len({call["id"] for call in calls}) == len(calls)
    for call, wanted in zip(calls, expect["tool_calls"], strict=True):
        assert call | {"arguments": json.loads(call["arguments"])} == {"id": call["id"]} | wanted


async def check_request(http, case, model):
    raw = case["raw"] if "raw" in case else json.dumps(case["body"])
    headers = {"content-type": "application/json"} | case.get("headers", {})
    response = await http.post(
        case["path"], content=raw.replace("MODEL", model).encode(), headers={k: v for k, v in headers.items() if v}
    )
    assert response.status_code == case["status"], response.text
    if case["status"] != 200:
        assert case.get("mentions", "") in response.json()["error"]["message"].lower()
    elif case.get("body", {}).get("stream"):
        last = '{"type":"message_stop"}' if case["path"] == "/v1/messages" else "[DONE]"
        assert response.text.endswith(f"data: {last}\n\n")
        assert '"error":{' not in response.text
    elif case["path"] == "/v1/responses":
        assert response.json()["status"] in ("completed", "incomplete")
    elif case["path"].startswith("/v1/messages"):
        assert response.json()["stop_reason" if case["path"] == "/v1/messages" else "input_tokens"]
    else:
        assert response.json()["choices"][0]["finish_reason"]
