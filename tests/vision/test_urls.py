"""Images that a client names by URL. They come from a server of the test's own, on loopback."""

import asyncio
from types import SimpleNamespace

import pytest
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from serve_app.pipeline import media_urls
from tests.support.harbour import serving
from tests.support.local import LocalGraph
from tests.support.vision import image_block, image_part, input_image, pdf, picture, saved, seeing_model, user

LOOPBACK = {"private_networks": ["127.0.0.1/32"]}
SAID = {"role": "assistant", "content": "Ahoy."}


@pytest.fixture(scope="module")
def _site():
    hits = []

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        hits.append(path := (request := Request(scope)).url.path)
        await asyncio.sleep(2 if path == "/slow" else 0)
        replies = {
            "/away": lambda: RedirectResponse(f"http://localhost:{request.url.port}/camera"),
            "/gone": lambda: Response(status_code=404),
            "/huge": lambda: Response(bytes(21 * 2**20)),
            "/tides": lambda: Response(pdf("Brest 11:40")),
        }
        await replies.get(path, lambda: Response(saved(picture(len(hits)))))()(scope, receive, send)

    with serving(app) as url:
        yield SimpleNamespace(url=url, hits=hits)


@pytest.fixture
def site(_site):
    _site.hits.clear()
    return _site


async def test_each_api_takes_a_url(site):
    graph, url = LocalGraph(seeing_model(), media_urls=LOOPBACK), f"{site.url}/camera"
    await graph.chat(messages=[user(image_part(url))], max_tokens=1)
    await graph.respond([user(input_image(url))], max_output_tokens=1)
    await graph.message([user(image_block(url))], max_tokens=1)
    assert len({prompt.images[0].key for prompt in graph.prompts}) == 1
    await graph.respond([user({"type": "input_file", "file_url": f"{site.url}/tides"})], max_output_tokens=1)
    assert "Brest 11:40" in graph.last_prompt()


async def test_a_history_keeps_what_was_fetched_and_a_new_turn_fetches_again(site, monkeypatch):
    monkeypatch.setattr(media_urls, "_NEW_FOR_S", 0)
    graph, look = LocalGraph(seeing_model(), media_urls=LOOPBACK), user(image_part(f"{site.url}/camera"))
    gone = user(image_part(f"{site.url}/gone"))
    for turns in ([gone, SAID, look], [gone, SAID, look, SAID, user("More.")], [gone, SAID, look]):
        await graph.chat(messages=turns, max_tokens=1)
    first, second, third = (prompt.images[0].key for prompt in graph.prompts)
    assert (first == second != third, sorted(site.hits)) == (True, ["/camera", "/camera", "/gone"])
    assert "[An image was left out here, because it answered with HTTP 404.]" in graph.last_prompt()


@pytest.mark.parametrize(
    ("path", "settings", "problem", "hits"),
    [
        ("/camera", {}, "private or local address", 0),
        ("/camera", LOOPBACK | {"fetch": False}, "fetches none", 0),
        ("/camera", LOOPBACK | {"allowed_domains": "localhost"}, "does not allow", 0),
        ("/away", LOOPBACK | {"allowed_domains": "127.0.0.1"}, "does not allow", 1),
        ("/slow", LOOPBACK | {"timeout_s": 0.5}, "within 0.5 s", 1),
        ("/huge", LOOPBACK, "limit of 20 MiB", 1),
    ],
)
async def test_a_url_that_is_not_fetched_is_named_by_its_field(site, path, settings, problem, hits):
    graph = LocalGraph(seeing_model(), media_urls=settings)
    error = (await graph.chat(messages=[user(image_part(f"{site.url}{path}?key=secret"))], status=400))["error"]
    assert (error["param"], problem in error["message"], len(site.hits)) == ("messages[0].content[0]", True, hits)
    assert "secret" not in error["message"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_DOWNLOADS", 2), ("MAX_TOTAL_BYTES", 2.5 * len(saved(picture())))])
async def test_at_a_limit_the_oldest_urls_are_left_out(site, monkeypatch, limit, value):
    monkeypatch.setattr(media_urls, limit, value)
    graph = LocalGraph(seeing_model(), media_urls=LOOPBACK)
    turns = [turn for number in range(3) for turn in (SAID, user(image_part(f"{site.url}/{number}")))]
    await graph.chat(messages=turns[1:], max_tokens=1)
    assert graph.last_prompt().index("beyond the limits") < graph.last_prompt().index("<|vision_start|>")
    assert len(graph.prompts[-1].images) == 2
