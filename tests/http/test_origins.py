"""Which hosts and which pages may reach the server."""

import pytest

from deployments.contracts.errors import SettingsError
from serve_app.access import keys
from serve_app.http.origins import refuse_exposure
from serve_app.settings.application import read_settings
from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model


def test_beyond_loopback_a_key_or_a_setting_is_needed():
    strict, open_ = (read_settings({"model_applications": "*", "allow_keyless": allow}) for allow in (False, True))
    for host, secrets, settings in [("::1", [], strict), ("0.0.0.0", ["k"], strict), ("0.0.0.0", [], open_)]:
        refuse_exposure(host, keys.Keys(secrets), settings)
    with pytest.raises(SettingsError, match="allow_keyless"):
        refuse_exposure("0.0.0.0", keys.Keys([]), strict)


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"origin": "https://other.invalid"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ({}, {"origin": "http://localhost:8000", "host": "localhost:8000"}, 200),
        ({}, {"origin": "http://rebound.invalid", "host": "rebound.invalid"}, 403),
        ({"keys": ["k"]}, {"origin": "https://llm.invalid", "sec-fetch-site": "same-origin"}, 200),
        ({"keys": ["k"], "cors_origins": ["https://App.invalid/"]}, {"origin": "https://app.invalid"}, 200),
    ],
)
async def test_origins(settings, headers, status):
    graph = LocalGraph(scripted_model(), **settings)
    graph.http.headers["x-api-key"] = "k"
    response = await graph.http.post("/v1/chat/completions", content='{"prompt": "hello"}', headers=headers)
    assert (response.status_code, len(graph.prompts)) == (status, status == 200)
    del graph.http.headers["x-api-key"]
    asked = await graph.http.options("/v1/messages", headers=headers | {"access-control-request-method": "POST"})
    for answer in (response, asked):
        assert ("access-control-allow-origin" in answer.headers) == ("cors_origins" in settings)
