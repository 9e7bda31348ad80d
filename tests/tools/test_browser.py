from ipaddress import ip_network

import pytest
from mcp import Client

from serve_app.tools import meta
from serve_app.tools.bundled.browser.server import browser_server
from serve_app.tools.bundled.browser.web import Web
from serve_app.web.guard import may_connect
from tests.support import research
from tests.support.harbour import serving


@pytest.fixture(scope="module")
def site():
    with serving(research.site([])) as url:
        yield url


def browser(site, allowed=("127.0.0.1",), timeout_s=30):
    server = browser_server(Web(site, list(map(ip_network, allowed)), 2**16, timeout_s))

    async def use(tool, told=None, **arguments):
        async with Client(server) as client:
            result = await client.call_tool(tool, arguments, meta={meta.RESPONSE: "r"} | (told or {}))
        return "Error: " * result.is_error + "".join(block.text for block in result.content)

    return use


async def test_a_page_is_numbered_paged_text_with_links(site):
    use = browser(site)
    first = await use("open", id=f"{site}/almanac")
    assert first.startswith(f"[0] Tide almanac ({site}/almanac)\n**viewing lines [0 - ")
    assert "【0†harbour office】" in first
    assert [text for text in ("track()", "【0†forged】", "7.3 metres") if text in first] == []
    assert [line[:4] for line in (await use("open", loc=40, num_lines=2)).splitlines()[3:]] == ["L40:", "L41:"]
    assert "【0†match at L" in await use("find", pattern="SPRING  range")
    assert "7.3 metres" in await use("open", id=0)
    assert (await use("open", id="0", cursor=0)).endswith("L0: Fermé à midi.")
    assert "<script>" in await use("open", cursor=0, view_source=True)


async def test_an_untidy_page_keeps_its_links_and_can_be_searched(site):
    use = browser(site)
    page = await use("open", id=f"{site}/index")
    assert [text for text in ("It’s", "†Office】", "†Chart】") if text not in page] == []
    for pattern in ("the spring range", "tide tables", "chart"):
        assert "†match at L" in await use("find", pattern=pattern)


async def test_responses_share_no_pages(site):
    use = browser(site)
    await use("search", query="tides")
    assert await use("open", {meta.RESPONSE: "other"}, id=0) == "Error: No page is open. Search, or open a URL."
    await use("end_response")
    assert "[0] is not open" in await use("find", pattern="a", cursor=0)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("file:///etc/hosts", "Only http and https"),
        ("SITE/absent", "HTTP 404"),
        ("SITE/chart", "only text"),
        ("SITE/go", "redirects more than 10"),
        ("SITE/go?to=file:///etc/hosts", "could not be fetched"),
        ("SITE/drip", "longer than 1 s"),
    ],
)
async def test_what_cannot_be_opened_says_why(site, target, words):
    assert words in await browser(site, timeout_s=1)("open", id=target.replace("SITE", site))


async def test_size_is_capped_after_decompression(site):
    use = browser(site)
    assert f"of {2**15}**" in await use("open", id=f"{site}/bomb")
    assert (await use("open", loc=2**15)).endswith("was cut here.]")


async def test_a_private_address_is_refused_by_number_by_name_and_after_a_redirect(site):
    hits = []
    with serving(research.site(hits), "127.0.0.2") as second, serving(research.site(hits)) as third:
        assert "private or local" in await browser(site)("open", id=f"{site}/go?to={second}/almanac")
        for url in (third, third.replace("127.0.0.1", "localhost"), third.replace("127.0.0.1", "[::ffff:127.0.0.1]")):
            assert "private or local" in await browser(site, allowed=())("open", id=f"{url}/almanac")
        by_name = f"{site.replace('127.0.0.1', 'localhost')}/go?to={third}/almanac"
        assert "Only these domains" in await browser(site)("open", {meta.ALLOWED_DOMAINS: ["localhost"]}, id=by_name)
        assert hits == []
        assert "Tide almanac" in await browser(site, ["127.0.0.0/30"])("open", id=f"{site}/go?to={second}/almanac")


def test_the_guard_as_a_function():
    refused = """127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
    192.0.0.192 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1
    64:ff9b::a9fe:a9fe 2002:7f00:1:: 2001::1"""
    assert [host for host in refused.split() if may_connect(host, ())] == []
    assert all(may_connect(host, ()) for host in ("93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"))
    assert [may_connect(host, [ip_network("10.1.0.0/16")]) for host in ("10.1.2.3", "10.2.0.1")] == [True, False]


async def test_a_wrong_search_endpoint_is_named(site):
    assert "HTTP 404" in await browser(f"{site}/no/such")("search", query="tides")
