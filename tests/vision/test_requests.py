"""Images and PDFs on each API, through all four stages."""

import asyncio
import base64
import logging
import subprocess
import sys

import pytest

from deployments.contracts.prompt import Prompt
from deployments.runtime.memory import limit_caches
from deployments.transport.envelope import unpack
from deployments.vision import decoding
from tests.support.local import LocalGraph, until
from tests.support.models import smol_folder
from tests.support.scripted import scripted_model
from tests.support.vision import (
    data_url,
    image_block,
    image_part,
    in_base64,
    input_image,
    pdf,
    picture,
    saved,
    seeing_model,
    user,
)

ONE, TWO = saved(picture(1)), saved(picture(2))
SAID = {"role": "assistant", "content": "Ahoy."}
APIS = {
    "chat": ("/v1/chat/completions", "messages", image_part),
    "responses": ("/v1/responses", "input", input_image),
    "messages": ("/v1/messages", "messages", image_block),
}


@pytest.fixture
def graph():
    return LocalGraph(seeing_model(max_cached_tokens=10_000))


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda file: files.append(file) or decode(file))
    return files


async def ask(graph, api, *turns, status=200):
    path, field, _ = APIS[api]
    limit = {"max_output_tokens" if api == "responses" else "max_tokens": 16}
    return await graph.post(path, status, **{field: list(turns)}, **limit)


def with_result(api, *content):
    if api == "chat":
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
        return [call, {"role": "tool", "name": "look", "tool_call_id": "c", "content": list(content)}]
    if api == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": list(content)}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    return [call, user({"type": "tool_result", "tool_use_id": "c", "content": list(content)})]


def pixels_sent(graph):
    return [len(unpack(call.body, Prompt).pixels) for call in graph.stages["Generate"].calls]


async def test_every_api_makes_the_same_prompt_and_counts_it(graph):
    turns = {api: [user(part(ONE), "Look."), *with_result(api, part(TWO))] for api, (_, _, part) in APIS.items()}
    for api in APIS:
        await ask(graph, api, *turns[api])
    [token_ids] = {tuple(prompt.sequences[0].prompt_ids) for prompt in graph.prompts}
    assert graph.last_prompt().count("<|vision_start|>" + "<|image_pad|>" * 80 + "<|vision_end|>") == 2
    tokenized = await graph.post("/tokenize", messages=turns["chat"])
    assert tokenized["tokens"] == list(token_ids)
    assert tokenized["images"] == [{"offset": image.offset, "length": 80} for image in graph.prompts[0].images]
    counts = [
        await graph.post("/v1/messages/count_tokens", messages=turns["messages"]),
        await graph.post("/v1/responses/input_tokens", input=turns["responses"]),
    ]
    assert [count["input_tokens"] for count in counts] == [len(token_ids)] * 2


@pytest.mark.parametrize(
    "part",
    [
        image_part(data_url(ONE, "image/jpeg")),
        image_part("data:image/png;base64," + base64.encodebytes(ONE).decode().replace("\n", "\r\n")),
        image_part(base64.urlsafe_b64encode(ONE).decode().rstrip("=")),
        image_part(data_url(ONE).replace("+", "%2B"), detail=None),
        {"type": "image_url", "image_url": data_url(ONE)},
        {"type": "image", "data": in_base64(ONE), "mimeType": "image/png"},
        {"type": "file", "file": {"filename": "a.png", "file_data": data_url(ONE, "application/octet-stream")}},
        input_image(ONE, file_id=None),
        image_block(ONE),
    ],
    ids=lambda _: "",
)
async def test_an_ordinary_variation_gives_the_same_pixels(graph, decoded, part):
    await ask(graph, "chat", user(part))
    assert (decoded, len(graph.prompts[-1].images)) == ([ONE], 1)


async def test_an_image_is_decoded_once_and_then_travels_as_its_key(graph, decoded):
    history = []
    for file in (ONE, TWO, ONE):
        history += [user(image_part(file), "hello")]
        await ask(graph, "chat", *history)
        history += [SAID]
    sent = [bytes(call.body) for call in graph.stages["Preprocess"].calls]
    assert [sum(in_base64(file).encode() in body for body in sent) for file in (ONE, TWO)] == [1, 1]
    assert (decoded, pixels_sent(graph)) == ([ONE, TWO], [1, 1, 0])


async def test_two_images_of_one_size_share_no_prefix_and_no_route(graph):
    replies = [await ask(graph, "chat", user(image_part(file), "hello")) for file in (ONE, TWO, ONE)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 64]
    one, two, _ = graph.prompts
    assert one.sequences[0].prompt_ids == two.sequences[0].prompt_ids
    assert not set(one.affinity.block_hashes) & set(two.affinity.block_hashes)


@pytest.mark.parametrize("cache_mib", [512, 0])
async def test_replicas_that_have_lost_an_image_get_it_again(graph, cache_mib):
    turn = user(image_part(ONE), image_part(TWO), "hello")
    await ask(graph, "chat", turn)
    graph.replace_engine()
    limit_caches(cache_mib)
    try:
        assert (await ask(graph, "chat", turn))["choices"][0]["finish_reason"]
    finally:
        limit_caches(512)
    assert pixels_sent(graph)[-1] == 2


@pytest.mark.parametrize("lost", ["Generate", "Postprocess"])
async def test_a_reply_resumes_on_a_replica_that_never_had_its_images(lost):
    graph, fields = LocalGraph(seeing_model(step_ms=3)), {"messages": [user(image_part(ONE), "Sing.")]}
    undisturbed = await graph.chat(**fields)
    reply = asyncio.create_task(graph.chat(**fields))
    steps = graph.generator._steps
    await until(lambda: graph.generator._steps > steps + 20)
    graph.replace_engine()
    graph.cut(lost)
    resumed = await reply
    assert resumed["choices"][0]["message"]["content"] == undisturbed["choices"][0]["message"]["content"]
    last = unpack(graph.stages["Generate"].calls[-1].body, Prompt)
    assert (len(last.pixels), len(last.sequences[0].generated_ids) > 10, last.is_admitted) == (1, True, True)


@pytest.mark.parametrize("api", APIS)
async def test_a_broken_image_is_refused_only_in_the_open_question(graph, api, caplog):
    (_, field, part), notice = APIS[api], "[An image was left out here, because it is damaged or cut off.]"
    broken = part(ONE[:999])
    with caplog.at_level(logging.DEBUG, "ray.serve"):
        error = (await ask(graph, api, user("Look.", part(ONE), broken), status=400))["error"]
        assert error["message"] == f"`{field}[0].content[2]` cannot be used: it is damaged or cut off."
        await ask(graph, api, user(broken), SAID, user(part(ONE)), *with_result(api, broken))
    assert (graph.last_prompt().count(notice), len(graph.prompts[-1].images)) == (2, 1)
    assert ("400" in caplog.text, in_base64(ONE)[60:90] in caplog.text) == (True, False)


async def test_replace_media_refuses_nothing():
    graph = LocalGraph(seeing_model(), replace_media=True)
    await ask(graph, "chat", user(image_part(b"png"), {"type": "input_audio"}, image_part(ONE)))
    assert (graph.last_prompt().count("was left out here"), len(graph.prompts[-1].images)) == (2, 1)


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (image_part("file:///etc/hostname"), "is not base64, a data URL or an http(s) URL"),
        (image_part(bytes(20 * 2**20 + 1)), "larger than the limit of 20 MiB"),
        (image_part(picture(size=(2100, 10))), "more than 200 times as long"),
        ({"type": "input_image", "file_id": "file-1"}, "file ids"),
        ({"type": "input_audio", "input_audio": {"data": "UklGRg=="}}, "no audio"),
        (image_part(b"%PDF-1.4 and no more"), "damaged or cut off"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_what_cannot_be_shown_is_named(graph, part, problem):
    assert problem in (await ask(graph, "chat", user(part), status=400))["error"]["message"]


async def test_a_requests_own_processor_options_are_refused_with_a_picture(graph):
    options = {"mm_processor_kwargs": {"max_pixels": 1000}, "status": 400}
    refusals = [
        await graph.chat(messages=[user(image_part(ONE))], **options),
        await graph.respond([user(input_image(ONE))], **options),
    ]
    assert [each["error"]["param"] for each in refusals] == ["mm_processor_kwargs"] * 2


async def test_the_oldest_images_make_room_in_steps():
    graph, part = LocalGraph(seeing_model(limit_mm_per_prompt={"image": 8})), image_part(ONE)
    error = (await ask(graph, "chat", user(*[part] * 9), status=400))["error"]
    assert (error["param"], "limit of 8 images" in error["message"]) == ("messages[0].content[8]", True)
    for count in (8, 9, 10, 11):
        await ask(graph, "chat", *[user(part), SAID] * (count - 1), user(part))
    assert [len(prompt.images) for prompt in graph.prompts] == [8, 7, 8, 7]


async def test_truncation_cuts_through_no_image(graph):
    await graph.chat(messages=[user(image_part(ONE), image_part(TWO), "hello")], truncate_prompt_tokens=130)
    assert (len(graph.prompts[-1].images), graph.last_prompt().count("<|image_pad|>")) == (1, 80)


async def test_a_cleared_result_loses_its_image(graph):
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"value": 1}, "keep": {"value": 0}}
    turns = [user("Look."), *with_result("messages", image_block(ONE))]
    await graph.message(turns, max_tokens=4, context_management={"edits": [edit]})
    assert graph.prompts[-1].images == []


@pytest.mark.parametrize("sees", [True, False])
@pytest.mark.parametrize("api", APIS)
async def test_a_pdf_becomes_its_text_and_for_a_vision_model_its_pages(api, sees):
    graph, file = LocalGraph(seeing_model() if sees else scripted_model()), pdf("Brest 11:40", "Cork 12:10")
    inline = {"filename": "tides.pdf", "file_data": data_url(file, "application/pdf")}
    source = {"type": "base64", "media_type": "application/pdf", "data": in_base64(file)}
    parts = {
        "chat": {"type": "file", "file": inline},
        "responses": {"type": "input_file", **inline},
        "messages": {"type": "document", "title": "tides.pdf", "source": source},
    }
    await ask(graph, api, user(parts[api]))
    assert "tides.pdf\n[Page 1 of 2]\nBrest 11:40" in graph.last_prompt()
    assert ("Cork 12:10" in graph.last_prompt(), len(graph.prompts[-1].images)) == (True, 2 * sees)


@pytest.mark.parametrize("api", APIS)
async def test_a_model_without_vision_gets_notices_and_no_file(api):
    graph, (_, field, part) = LocalGraph(scripted_model()), APIS[api]
    assert f"`{field}[0].content`" in (await ask(graph, api, user(part(ONE)), status=400))["error"]["message"]
    await ask(graph, api, user(part(ONE), "Look."), *with_result(api, part(TWO)))
    assert graph.last_prompt().count("[An image was left out here, because this model reads only text.]") == 2
    assert max(len(call.body) for call in graph.stages["Preprocess"].calls) < 1000


async def test_the_list_of_models_says_which_see(graph):
    listed = [await each.get("/v1/models", client_version=1) for each in (graph, LocalGraph(scripted_model()))]
    for key in ("data", "models"):
        assert [page[key][0]["input_modalities"] for page in listed] == [["text", "image"], ["text"]]


def test_a_model_without_vision_imports_nothing_for_images():
    code = f"""
import sys
import deployments.generate.stage, deployments.postprocess.stage, deployments.preprocess.stage
import serve_app.pipeline.client
from serve_app.build.resolve import ModelSettings, resolve
resolve(ModelSettings(source={str(smol_folder())!r}), "replay")
print(*sys.modules)"""
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"PIL", "pypdfium2", "zstandard", "numpy", "aiohttp"} & set(modules) == set()
