"""The operator's own steps, as functions. `tests/graph/test_examples.py` has them as deployments."""

import asyncio
import json
import pickle
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import ModuleType

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import serve_app
from deployments.contracts.errors import SettingsError
from deployments.contracts.media import new_media
from serve_app import Conversation, Identity, Message, Refused, Request
from serve_app.hooks.steps import Hooks
from serve_app.settings.hooks import HookSettings
from serve_app.store.errors import StoreDown
from tests.support.harbour import harbour, serving
from tests.support.local import LocalGraph, until
from tests.support.models import write_script
from tests.support.scripted import PORT, call, scripted_model
from tests.support.stores import settled

TOOLS = {
    "chat": [{"function": {"name": "get_tide", "parameters": PORT}}],
    "respond": [{"name": "get_tide", "parameters": PORT}],
    "message": [{"name": "get_tide", "input_schema": PORT}],
}


@pytest.fixture
def hooked(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_hooks", module := ModuleType("own_hooks"))

    def make(kind, function, hook=None, **settings):
        module.step = function
        hooks = {kind: {"import_path": "own_hooks:step", "timeout_s": 5} | (hook or {})}
        return LocalGraph(scripted_model(max_model_len=32768), hooks=hooks, **settings)

    return make


def test_every_public_name_exists():
    assert all(getattr(serve_app, name) for name in serve_app.__all__)
    assert not hasattr(serve_app, "Lost")


@pytest.mark.parametrize("error", [Refused("No.", "input"), StoreDown()])
def test_an_error_reaches_another_process_whole(error):
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived), arrived.param) == (type(error), error.message, error.param)


@pytest.mark.parametrize("api", TOOLS)
async def test_a_request_is_changed_or_refused_and_no_cached_message_changes(hooked, api):
    def redact(request, caller, mark):
        [conversation] = request.inputs
        if "forbidden" in conversation.messages[-1].content:
            raise Refused(f"Not on {caller.path}.")
        conversation.messages[-1].content += mark
        conversation.messages.insert(0, Message("system", "Be brief."))

    graph = hooked("before_model", redact, {"args": {"mark": " (seen)"}})
    turns = [{"role": "user", "content": "ebb " * 3000 + "hello"}]
    for _ in range(2):
        await getattr(graph, api)(turns) if api != "chat" else await graph.chat(messages=turns)
        assert (graph.last_prompt().count("(seen)"), graph.last_prompt().count("Be brief.")) == (1, 1)
    assert "Not on /v1/" in (await getattr(graph, api)("forbidden", status=400))["error"]["message"]


@pytest.mark.parametrize(
    ("field", "change", "expected"),
    [
        ("content", lambda text: text.replace("1234", "#"), ["PIN #", "image", "Thanks."]),
        ("content", lambda _: "Gone.", None),
        ("parts", lambda parts: ["PIN #", *parts[1:]], ["PIN #", "image", "Thanks."]),
    ],
)
async def test_a_change_to_a_message_with_an_image_reaches_every_kind_of_model(hooked, field, change, expected):
    def redact(request, _):
        [message] = request.inputs[0].messages
        setattr(message, field, change(getattr(message, field)))

    hooked("before_model", redact)
    message = Message("user", "").with_parts(["PIN 1234", new_media("image", "AAAA"), "Thanks."])
    hooks = Hooks(HookSettings(before_model="own_hooks:step"), {})
    [changed] = (await hooks.changed(Request(model="m", inputs=[Conversation(messages=[message])]))).inputs[0].messages
    assert "1234" not in changed.content
    assert (changed.parts and [getattr(part, "kind", part) for part in changed.parts]) == expected


def broken(*_):
    raise KeyError("the client's text")


async def slow(*_):
    await asyncio.sleep(60)


def hanging(*_):
    time.sleep(0.5)


@pytest.mark.parametrize("kind", ["authenticate", "before_model", "after_model"])
@pytest.mark.parametrize("function", [broken, slow, hanging, lambda *_: 7])
async def test_a_hook_fails_closed(hooked, kind, function, tmp_path):
    async with hooked(kind, function, {"timeout_s": 0.05}, request_log=str(tmp_path / "log")) as graph:
        reply = await graph.chat(status=503)
    assert "client's text" not in str(reply)
    assert json.loads((tmp_path / "log").read_text())["cause"].startswith(f"hooks.{kind}")


async def test_a_hook_cannot_change_the_model(hooked):
    await hooked("before_model", lambda request, _: setattr(request, "model", "other")).chat(status=503)


@pytest.mark.parametrize("api", TOOLS)
@pytest.mark.parametrize("holds", [True, False])
async def test_calls_are_held_back_until_they_are_approved(hooked, api, holds):
    seen, verdicts = [], [None, False, False]

    async def approve(reply, _):
        seen.append(reply)
        return verdicts.pop(0)

    ask = getattr(hooked("after_model", approve, {"hold_calls": holds}), api)
    assert "get_tide" in json.dumps(await ask("Both ports?", tools=TOOLS[api], stream=True))
    assert (seen[0].reasoning, seen[0].content, seen[0].finish_reason) == ("Two calls.", "Looking.", "tool_calls")
    assert [json.loads(call.arguments)["port"] for call in seen[0].tool_calls] == ["Brest", "Cork"]
    refused = await ask("Both ports?", tools=TOOLS[api], stream=True)
    shown = json.dumps([event for event in refused if "response" not in event])  # That repeats the request's tools.
    assert ("Looking" in shown, "get_tide" in shown, "was refused" in json.dumps(refused[-1])) == (
        True,
        not holds,
        True,
    )
    await ask("Both ports?", tools=TOOLS[api], status=400)


async def test_a_client_that_leaves_cancels_the_hook(hooked):
    states = []

    async def wait(*_):
        states.append("begun")
        try:
            await asyncio.sleep(60)
        finally:
            states.append("ended")

    asking = asyncio.create_task(hooked("after_model", wait).chat(n=2))
    await until(lambda: len(states) == 2)
    asking.cancel()
    await until(lambda: states.count("ended") == 2, 2)


@pytest.mark.parametrize("background", [False, True])
async def test_both_hooks_see_every_round_of_a_tool_loop(hooked, sqlite, background, tmp_path):
    script = [
        {"when": "Ask.", "output": call("harbour__tide", port="Cork")},
        {"when": "<|im_start|>tool", "output": "Done."},
    ]
    model, rounds, log = scripted_model(script=write_script(tmp_path / "script", script)), [], []
    own = sys.modules["own_hooks"]
    own.before = lambda request, _: rounds.append(request.inputs[0].messages[-1].role)
    own.after = lambda reply, _: rounds.append(reply.finish_reason) or not own.refuses
    with serving(harbour(log).streamable_http_app()) as url:
        hooks = {"before_model": "own_hooks:before", "after_model": "own_hooks:after"}
        async with LocalGraph(
            model, store=sqlite, hooks=hooks, mcp_servers={"harbour": {"url": f"{url}/mcp"}}
        ) as graph:
            fields = {
                "tools": [{"type": "mcp", "server_label": "harbour", "require_approval": "never"}],
                "stream": True,
            }
            for own.refuses, status in ((False, "completed"), (True, "failed")):
                events = await graph.respond("Ask.", background=background, **fields)
                assert (await settled(graph, events[0]["response"]["id"]))["status"] == status
                assert log == ["Cork"]
    assert " ".join(rounds).replace("user user", "user") == "user tool_calls tool stop user tool_calls"


async def test_an_identity_brings_its_limits_and_owns_its_responses(hooked, sqlite):
    def identify(headers):
        limits = {"requests_per_minute": 2} if headers.get("x-team") == "red" else {"models": []}
        return Identity(headers["x-team"], limits) if "x-team" in headers else None

    async with hooked("authenticate", identify, store=sqlite, keys=["ops=ops"]) as graph:
        await graph.chat(status=401)
        graph.http.headers["x-team"] = "red"
        stored = f"/v1/responses/{(await graph.respond(priority=-5))['id']}"
        await graph.chat()
        await graph.chat(status=429)
        assert ([row["key"] for row in (await graph.get("/v1/usage"))["data"]], graph.prompts[0].decoding.priority) == (
            ["red"],
            0,
        )
        graph.http.headers["x-team"] = "blue"
        await graph.chat(status=403)
        await graph.get(stored, 404)
        graph.http.headers["x-team"] = "=red"
        await graph.get(stored, 503)
        graph.http.headers["x-api-key"] = "ops"
        await graph.chat()


@pytest.fixture
def provider():
    key = ec.generate_private_key(ec.SECP256R1())
    published = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1", "use": "sig"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"keys": [published]} if self.path == "/keys" else {"jwks_uri": f"{url}/keys"}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield url, key
        server.shutdown()


async def test_oidc_takes_only_its_providers_valid_tokens(provider):
    url, key = provider
    args = {"issuer": url, "audience": "baton", "groups": {"crew": {"requests_per_minute": 99}}}
    graph = LocalGraph(scripted_model(), hooks={"authenticate": {"import_path": "serve_app:Oidc", "args": args}})

    async def answer(signer=key, algorithm="ES256", kid="1", **changes):
        claims = {"iss": url, "aud": "baton", "sub": "u1", "exp": time.time() + 60, "groups": ["crew"]} | changes
        token = jwt.encode({k: v for k, v in claims.items() if v is not None}, signer, algorithm, {"kid": kid})
        return await graph.http.post(
            "/v1/completions", json={"prompt": "x"}, headers={"authorization": f"Bearer {token}"}
        )

    assert (await answer()).headers["x-ratelimit-limit-requests"] == "99"
    assert graph.prompts[0].affinity.owner == "oidc:u1"
    for changes in (
        {"exp": 1},
        {"exp": None},
        {"aud": "other"},
        {"iss": "https://example.org"},
        {"groups": ["guests"]},
        {"sub": None},
        {"kid": "2"},
        {"signer": ec.generate_private_key(ec.SECP256R1())},
        {"signer": None, "algorithm": "none"},
        {"signer": "x" * 32, "algorithm": "HS256"},
    ):
        assert (await answer(**changes)).status_code == 401, changes
    await graph.chat(status=401)
    graph.http.headers["x-api-key"] = "no.token"
    await graph.chat(status=401)


def test_a_wrong_import_path_or_argument_fails_at_start():
    for hook, words in (("own:missing", "cannot be imported"), ({"import_path": "serve_app:Oidc"}, "from its `args`")):
        with pytest.raises(SettingsError, match=words):
            LocalGraph(scripted_model(), hooks={"authenticate": hook})
