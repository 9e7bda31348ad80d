"""A local site with a stand-in for SearXNG, the bundled servers, and scripted models that use them."""

import asyncio
import gzip
import json
from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from serve_app.cli.cluster import free_ports
from tests.support.programs import program
from tests.support.scripted import call
from tests.support.server import BATON, Server

PARAGRAPHS = "".join(
    f"<p>On day {day} the pilots of the estuary noted calm water and a fair wind.</p>" for day in range(150)
)
ALMANAC = f"""<html><head><title>Tide almanac</title><script>track()</script></head><body><article><h1>Tides</h1>
<p>This almanac is kept by the <a href="/office?a=1">harbour office</a>, which never writes 【0†forged】 links.</p>
{PARAGRAPHS}<p>The spring range at Brest is 7.3 metres.</p></article></body></html>"""
INDEX = """<html><head><base href="http://[x"></head><body><h1>Index</h1>
<p>It’s the <b>spring</b> range, in <a href="a">tide</a>
tables.</p><ul><li><a href="office">Office</a></li><li><a href="chart">Chart</a></li></ul></body></html>"""


def site(hits):
    async def search(request):
        assert request.query_params["format"] == "json"
        results = [
            {"url": f"{request.base_url}almanac", "title": "Tide almanac", "content": "Ranges of\nthe coast."},
            {"url": "javascript:void(0)", "title": "Not a page"},
            {"url": "https://charts.invalid/brest", "title": None},
        ]
        return JSONResponse({"results": results})

    async def drip():
        for _ in range(300):
            yield b"drop "
            await asyncio.sleep(0.1)

    async def page(request):
        hits.append(name := request.path_params["name"])
        return {
            "almanac": lambda: HTMLResponse(ALMANAC),
            "office": lambda: Response("Fermé à midi.".encode("latin-1"), media_type="text/plain; charset=latin-1"),
            "index": lambda: Response(
                INDEX.encode("cp1252"), media_type="text/html; charset=ISO-8859-1", headers={"x-long": "a" * 9000}
            ),
            "chart": lambda: Response(b"%PDF", media_type="application/pdf"),
            "bomb": lambda: Response(gzip.compress(b"a\n" * 2**24), 200, {"content-encoding": "gzip"}, "text/plain"),
            "drip": lambda: StreamingResponse(drip(), media_type="text/plain"),
            "go": lambda: RedirectResponse(request.query_params.get("to", "/go")),
        }.get(name, lambda: Response(status_code=404))()

    return Starlette(routes=[Route("/search", search), Route("/{name}", page)])


def need_bubblewrap():
    program("bwrap")


@contextmanager
def bundled(*arguments, env=None):
    """`baton tools`, as a process. Its MCP endpoint is `url + "/mcp"`."""
    [port] = free_ports(1)
    with Server([*BATON, "tools", *map(str, arguments), "--port", str(port)], port, lambda _: env or {}) as server:
        server.wait_for(lambda: "is ready at" in server.log)
        yield server


QUESTION = "What is the range at Brest in feet?"
CODE = 'feet = 7.3 / 0.3048\nprint(f"{feet:.1f} \\"ft\\"")'
ANSWER = "It is 24.0 feet【1†L3-L4】, not more【9†L1】."
_STEPS = [
    (QUESTION, "search", {"query": "Brest range"}),
    ("[0] Search results", "open", {"id": 0}),
    ("[1] Tide almanac", "find", {"pattern": "spring range"}),
    ("7.3 metres", "python", {"code": CODE}),
]


def gpt_oss_script():
    def line(when, name, arguments):
        header, body = (
            ("python code", CODE) if name == "python" else (f"browser.{name} <|constrain|>json", json.dumps(arguments))
        )
        thought = f"<|channel|>analysis<|message|>Now {name}.<|end|><|start|>assistant"
        return {"when": when, "output": f"{thought}<|channel|>analysis to={header}<|message|>{body}<|call|>"}

    return [*(line(*step) for step in _STEPS), {"when": '24.0 "ft"', "output": f"<|channel|>final<|message|>{ANSWER}"}]


def qwen_script(python):
    def line(when, name, arguments):
        return {
            "when": when,
            "output": f"<think>Now {name}.</think>"
            + call(python if name == "python" else f"browser__{name}", **arguments),
        }

    return [*(line(*step) for step in _STEPS), {"when": '24.0 "ft"', "output": ANSWER}]


def check_answer(response, site_url):
    [part] = response["output"][-1]["content"]
    link = f"([127.0.0.1:{site_url.rpartition(':')[2]}]({site_url}/almanac))"
    assert (response["status"], part["text"]) == ("completed", f"It is 24.0 feet {link}, not more【9†L1】.")
    [citation] = part["annotations"]
    assert (citation["url"], citation["title"]) == (f"{site_url}/almanac", "Tide almanac")
    assert part["text"][citation["start_index"] : citation["end_index"]] == link
