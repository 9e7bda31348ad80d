"""Scripted models research a question with the two bundled servers."""

import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from openai import OpenAI

from deployments.generate.stop_tokens import end_token_ids
from serve_app.api.responses.citations import Citations
from serve_app.tools.pages import Pages
from tests.support import research
from tests.support.grammars import refusal
from tests.support.harbour import serving
from tests.support.local import until
from tests.support.models import gpt_oss_in, load, write_script
from tests.support.research import CODE, QUESTION, check_answer
from tests.support.responses import check_stream
from tests.support.scripted import TEMPLATE
from tests.support.server import ROOT, Server
from tests.support.stores import settled

TOOLS = [{"type": "web_search_preview"}, {"type": "code_interpreter", "container": {"type": "auto"}}]


@pytest.fixture(scope="module")
def site():
    with serving(research.site([])) as url:
        yield url


@pytest.fixture(scope="module")
def processes(site):
    research.need_bubblewrap()
    with (
        research.bundled("browser", "--search-url", site, "--allow", "127.0.0.1") as browser,
        research.bundled("python") as python,
    ):
        yield browser, python


@pytest.fixture(scope="module")
def servers(processes):
    browser, python = (f"{process.url}/mcp" for process in processes)
    return {
        "browser": {"url": browser, "serves": "web_search"},
        "sandbox": {"url": python, "serves": "code_interpreter"},
    }


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = gpt_oss_in(tmp_path_factory.mktemp("gpt-oss"))
    return load(folder, engine_args={"script": write_script(folder / "script.jsonl", research.gpt_oss_script())})


def qwen(folder, python):
    script = write_script(folder / "script.jsonl", research.qwen_script(python))
    return load(family="qwen3", chat_template=TEMPLATE, engine_args={"script": script})


def check_research(response, site):
    check_answer(response, site)
    search, opened, found, code = (item for item in response["output"] if item["type"].endswith("_call"))
    sources = [{"type": "url", "url": url} for url in (f"{site}/almanac", "https://charts.invalid/brest")]
    assert search["action"] == {
        "type": "search",
        "query": "Brest range",
        "queries": ["Brest range"],
        "sources": sources,
    }
    assert opened["action"] == {"type": "open_page", "url": f"{site}/almanac"}
    assert found["action"] == {"type": "find_in_page", "pattern": "spring range", "url": f"{site}/almanac"}
    assert (code["code"], code["outputs"]) == (CODE, [{"type": "logs", "logs": '24.0 "ft"\n'}])


def test_gpt_oss_researches_in_all_three_modes_on_the_real_graph(servers, gpt_oss, site, tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "gpt-oss-tools.yaml").read_text())
    args = config["applications"][0]["args"]
    args["models"] = [
        {"name": "m", "source": gpt_oss.spec.source.path, "engine": "replay", "engine_args": gpt_oss.spec.engine_args}
    ]
    for server, ours in zip(args["mcp_servers"].values(), servers.values(), strict=True):
        server["url"] = ours["url"]
    args["mcp_servers"]["harbour"] = {"command": [sys.executable, str(ROOT / "tests/support/harbour.py")]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with Server.baton("--config", tmp_path / "config.yaml") as server:
        server.wait_until_ready()
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
        ask = {"model": "m", "input": QUESTION, "tools": TOOLS}
        check_research(client.responses.create(**ask).to_dict(), site)
        for background in (False, True):
            with client.responses.stream(**ask, background=background) as stream:
                check_research(stream.get_final_response().to_dict(), site)
        listed = client.responses.create(model="m", input=QUESTION, tools=[{"type": "mcp", "server_label": "harbour"}])
        assert listed.output[0].tools[0].name == "tide"


@pytest.mark.parametrize("mode", ["whole", "stream", "background"])
async def test_gpt_oss_sees_its_own_tools(replica, servers, processes, gpt_oss, site, mode):
    graph = await replica(gpt_oss, mcp_servers=servers)
    response = await graph.respond(QUESTION, tools=TOOLS, stream=mode == "stream", background=mode == "background")
    check_research(check_stream(response) if mode == "stream" else await settled(graph, response["id"]), site)
    prompt = graph.last_prompt()
    assert ("namespace browser" in prompt, "## python" in prompt, "functions" in prompt) == (True, True, False)
    assert "<|start|>browser.open to=assistant<|channel|>analysis<|message|>[1] Tide almanac" in prompt
    for earlier, line in zip(graph.prompts, research.gpt_oss_script(), strict=True):
        token_ids = gpt_oss.tokenizer.encode(line["output"].removesuffix("<|call|>"))
        assert refusal(gpt_oss, earlier, token_ids + end_token_ids(gpt_oss)[:1]) is None
    assert f"to=python<|channel|>analysis <|constrain|>code<|message|>{CODE}<|call|>" in prompt
    await until(lambda: len(processes[1].processes()) == 1, 5)  # The sandbox ends with the response.


async def test_tool_choice_none_binds_its_own_tools_too(replica, servers, gpt_oss):
    response = await (await replica(gpt_oss, mcp_servers=servers)).respond(
        "7.3 metres", tools=TOOLS, tool_choice="none", max_output_tokens=99
    )
    assert [item for item in response["output"] if item["type"].endswith("_call")] == []


async def test_other_families_see_functions(replica, servers, site, tmp_path):
    graph = await replica(qwen(tmp_path, "python"), mcp_servers=servers)
    first = check_stream(await graph.respond(QUESTION, tools=TOOLS, stream=True, tool_choice={"type": "web_search"}))
    check_research(first, site)
    names = ["browser__search", "browser__open", "browser__find"]
    assert ([tool.name for tool in graph.prompts[0].tools], graph.prompts[0].constraints.allowed_tools) == (
        [*names, "python"],
        names,
    )
    only = {"type": "web_search", "filters": {"allowed_domains": ["charts.invalid"]}}
    second = await graph.respond(
        QUESTION, tools=[only], previous_response_id=first["id"], max_tool_calls=1, max_output_tokens=99
    )
    assert "7.3 metres" in graph.last_prompt()
    assert second["output"][1]["results"][0]["snippet"].startswith("[3] Search results")
    assert [source["url"] for source in second["output"][1]["action"]["sources"]] == ["https://charts.invalid/brest"]


async def test_qwen3_does_the_same_through_mcp_with_an_approval(replica, servers, site, tmp_path):
    client = (await replica(qwen(tmp_path, "sandbox__python"), mcp_servers=servers)).openai()
    tools = [
        {"type": "mcp", "server_label": label, "require_approval": {"never": {"read_only": True}}} for label in servers
    ]
    async with client.responses.stream(model="m", input=QUESTION, tools=tools) as stream:
        first = await stream.get_final_response()
    assert [tool.name for tool in first.output[1].tools] == ["python"]
    assert [item.name for item in first.output if item.type == "mcp_call"] == ["search", "open", "find"]
    approval = {"type": "mcp_approval_response", "approval_request_id": first.output[-1].id, "approve": True}
    async with client.responses.stream(
        model="m", input=[approval], tools=tools, previous_response_id=first.id
    ) as stream:
        check_answer((await stream.get_final_response()).to_dict(), site)


async def test_a_built_in_tool_that_cannot_be_served_fails_no_request(replica, mcp):
    graph = await replica(server={"command": ["false"], "serves": ["web_search", "code_interpreter"]})
    assert (await graph.respond("We met.", tools=TOOLS))["status"] == "completed"
    assert (await graph.respond("We met.", tools=[{"type": "web_search", "external_web_access": False}]))["tools"] == []
    await graph.respond(tools=TOOLS, tool_choice={"type": "code_interpreter"}, status=400)
    await graph.respond(tools=[{"type": "code_interpreter", "container": "cntr_1"}], status=400)


@given(
    st.lists(st.sampled_from(["【0†L1】", "【0†L7-L8】", "【1†L2】", "【", "】", "0†", "L", "🌊", "a" * 39])),
    st.integers(1, 7),
)
def test_citations_do_not_depend_on_how_the_text_is_cut(scraps, size):
    pages, text = Pages(), "".join(scraps)
    pages.add(
        "[0] Search results\n**viewing lines [0 - 5] of 5**\n"
        "L0: 【0†A†a.invalid】 https://a.invalid/\nL5: 【1†B†b.invalid】 https://b.invalid/(b)"
    )

    def written(pieces):
        citations = Citations(pages)
        fed = [citations.feed(piece) for piece in pieces]
        return "".join(text for text, _ in fed) + citations.finish(), [found for _, more in fed for found in more]

    whole, annotations = written([text])
    assert written([text[start : start + size] for start in range(0, len(text), size)]) == (whole, annotations)
    assert [found["title"] for found in annotations].count("B") == scraps.count("【0†L7-L8】")
    for found in annotations:
        assert whole[found["start_index"] : found["end_index"]].startswith(f"([{found['title'].lower()}.invalid](")
