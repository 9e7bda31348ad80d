"""Files and batches, through OpenAI's SDK."""

import asyncio
import json
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import openai
import pytest

from deployments.generate import spare
from serve_app.api.batches import files
from serve_app.batches import lines, manager, run
from serve_app.cli import batch as command
from serve_app.store import uploads
from tests.support.local import until
from tests.support.stores import cut_off, row_counts
from tests.support.usage import counts_of

CHAT = "/v1/chat/completions"
KEYS = ["red=red", "blue=blue"]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for module, name, value in ((manager, "SWEEP_S", 0.05), (run, "SAVE_S", 0.02), (uploads, "CHUNK_BYTES", 1000)):
        monkeypatch.setattr(module, name, value)


def line(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}, ensure_ascii=False)


async def submit(client, given, endpoint=CHAT):
    data = given if isinstance(given, bytes) else "\n".join(given).encode()
    file = await client.files.create(file=("in.jsonl", data), purpose="batch")
    return await client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


async def reached(
    client, batch, condition=lambda found: found.status in ("completed", "failed", "cancelled", "expired")
):
    async with asyncio.timeout(60):
        while not condition(found := await client.batches.retrieve(batch.id)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return found


async def results(client, batch):
    async def read(file_id):
        return list(map(json.loads, (await client.files.content(file_id)).content.splitlines())) if file_id else []

    return await read(batch.output_file_id), await read(batch.error_file_id)


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        (CHAT, {"messages": HELLO}),
        ("/v1/completions", {"prompt": "hello", "max_tokens": 50}),
        ("/v1/responses", {"input": "hello", "background": True}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 50}),
    ],
)
async def test_a_bad_line_fails_alone_with_its_number(replica, endpoint, body):
    client = (await replica()).openai()
    given = [
        "\ufeff" + line("a 🌊\u2028", endpoint, **body, stream=True),
        "",
        "{broken",
        line("b", endpoint, **body, temperature=9),
        line("b", endpoint, **body),
        line("c", "/v1/other", **body),
        "  ",
        "[]",
        line("d", endpoint, **body, model="other"),
        json.dumps({"custom_id": "e", "body": body | {"user": "x" * 3000}}),
        "",
    ]
    batch = await reached(client, await submit(client, "\r\n".join(given).encode(), endpoint))
    answered, failed = await results(client, batch)
    assert (batch.status, batch.request_counts.to_dict()) == ("completed", {"total": 8, "completed": 2, "failed": 6})
    assert [(each["custom_id"], "sailor" in json.dumps(each["response"]["body"])) for each in answered] == [
        ("a 🌊\u2028", True),
        ("e", True),
    ]
    assert [(each["error"]["line"], each["custom_id"]) for each in failed] == [
        (3, None),
        (4, "b"),
        (5, "b"),
        (6, "c"),
        (8, None),
        (9, "d"),
    ]
    assert (failed[1]["response"]["status_code"], failed[1]["error"]["message"][:21]) == (400, "Line 4: `temperature`")


@pytest.mark.parametrize("loss", ["cut off", "stopped", "Generate"])
async def test_each_line_is_answered_and_charged_once_through_a_loss(replica, monkeypatch, loss):
    monkeypatch.setattr(run, "LEASE_S", 1)
    first = await replica(step_ms=1, batch_concurrency=4)
    batch = await submit(first.openai(), [line(n, messages=HELLO) for n in range(60)])
    await reached(first.openai(), batch, lambda found: found.request_counts.completed > 5)
    client = (other := await replica(step_ms=1, batch_concurrency=4)).openai()
    if loss == "cut off":  # It goes on answering, and comes back while the other has the batch.
        with cut_off(first):
            await until(lambda: other.prompts)
    else:
        await first.services.stop_batches() if loss == "stopped" else first.cut(loss)
    answered, failed = await results(client, batch := await reached(client, batch))
    assert ([each["custom_id"] for each in answered], failed) == (list(map(str, range(60))), [])
    assert bool(other.prompts) == (loss != "Generate")
    expected = sum((counts_of(each["response"]["body"]["usage"]) for each in answered), Counter())
    assert Counter((await other.get("/v1/usage", by=""))["data"][0]) == expected
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (60, expected["output_tokens"])


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_batch_that_is_stopped_keeps_its_answers_and_frees_the_engine(replica, monkeypatch, ending):
    client = (graph := await replica(step_ms=5)).openai()
    batch = await submit(client, [line(0, messages=HELLO), *(line(n, prompt="x") for n in (1, 2))])
    await reached(client, batch, lambda found: found.request_counts.completed)
    if ending == "cancelled":
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
    else:
        monkeypatch.setattr(run, "time", SimpleNamespace(time=lambda: batch.expires_at))
    answered, failed = await results(client, batch := await reached(client, batch))
    assert (batch.status, len(answered), [each["error"]["code"] for each in failed]) == (
        ending,
        1,
        [f"batch_{ending}"] * 2,
    )
    await until(lambda: not graph.engine.running())
    assert (await client.batches.cancel(batch.id)).status == ending


async def test_lines_with_one_prefix_run_together(replica):
    client = (graph := await replica(batch_concurrency=1)).openai()
    given = [
        line(
            n,
            messages=[
                {"role": "system", "content": f"manual {n % 3} " * 100},
                {"role": "user", "content": f"{n} hello"},
            ],
        )
        for n in range(12)
    ]
    await reached(client, await submit(client, given))
    manuals = [graph.model.tokenizer.decode(prompt.sequences[0].prompt_ids[:10]) for prompt in graph.prompts]
    assert [len(list(group)) for _, group in groupby(manuals)] == [4, 4, 4]


async def test_a_batch_takes_the_engine_only_while_nobody_else_wants_it(replica, monkeypatch):
    monkeypatch.setattr(spare, "QUIET_S", 0.2)
    client = (graph := await replica(step_ms=5, keys=KEYS, key_limits={"*": 2})).openai("red")
    graph.http.headers["x-api-key"] = "red"
    chatting = asyncio.create_task(graph.chat("x"))
    await until(graph.engine.running)
    await submit(client, [line(n, prompt="x") for n in range(40)])
    await until(lambda: graph.engine.running() == 1 + 8)
    await graph.chat()
    assert graph.engine.running() == 1 + 8
    chatting.cancel()
    await until(lambda: graph.engine.running() == 40)


async def test_files_and_batches_belong_to_their_key_and_leave_nothing_behind(replica):
    graph = await replica(keys=KEYS)
    graph.services.set_limits({"keys": {"red": {"models": []}}})
    client, foreign = graph.openai("red"), graph.openai("blue")
    batch = await reached(client, await submit(client, data := line(0, messages=HELLO).encode() + b"\n" * 2500))
    assert (await results(client, batch))[1][0]["response"]["status_code"] == 403
    assert (await client.files.content(batch.input_file_id)).content == data
    assert [each.purpose async for each in client.files.list(limit=1)] == ["batch_output", "batch"]
    assert [each.id async for each in client.batches.list()] == [batch.id]
    assert [each async for each in foreign.files.list()] == [each async for each in foreign.batches.list()] == []
    for asking in (
        *(
            method(batch.input_file_id)
            for method in (foreign.files.retrieve, foreign.files.content, foreign.files.delete)
        ),
        *(method(batch.id) for method in (foreign.batches.retrieve, foreign.batches.cancel)),
        foreign.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            await asking
    for file_id in (batch.input_file_id, batch.error_file_id):
        await client.files.delete(file_id)
    assert await row_counts(graph) == {"batches": 1}


async def test_a_file_of_no_use_says_why(replica, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINES", 2)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    client = (graph := await replica()).openai()
    for data, code in (
        (b"", "empty_file"),
        (b"{}\n" * 3, "too_many_lines"),
        ("{}".encode("utf-16"), "invalid_encoding"),
    ):
        batch = await reached(client, await submit(client, data))
        assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    for options, status in (
        ({"files": {"file": b"x" * 99_000}, "data": {"purpose": "batch"}}, 413),
        ({"files": {"file": b"x"}, "data": {"purpose": "vision"}}, 400),
        ({"json": {"purpose": "batch"}}, 400),
        ({"content": b"--a\r\nbroken", "headers": {"content-type": "multipart/form-data; boundary=a"}}, 400),
    ):
        assert (await graph.http.post("/v1/files", **options)).status_code == status


async def test_the_command_writes_the_results_and_names_the_lines_that_failed(replica, baton, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "POLL_S", 0.02)
    graph, file = await replica(), tmp_path / "in.jsonl"
    file.write_text("\n".join(["oops", line("a", messages=HELLO)]))
    status, shown = await baton(graph, "batch", file)
    written = (tmp_path / "in.results.jsonl").read_text()
    assert (status, "completed: 1 of 2 answered, 1 failed" in shown, "Line 1:" in shown) == (1, True, True)
    assert [json.loads(each)["custom_id"] for each in written.splitlines()] == ["a", None]
    await baton(graph, "batch", shown.split()[1].rstrip("."), "-o", tmp_path / "again")
    assert (tmp_path / "again").read_text() == written
    for arguments, words in (([tmp_path / "none"], "No such file"), ([file, "-o", file], "overwrite")):
        assert words in (await baton(graph, "batch", *arguments))[1]


def test_a_nan_is_not_taken_for_a_field_that_is_not_set():
    [read] = lines.LineReader(CHAT).feed(line("a", messages=HELLO, temperature=float("nan")).encode() + b"\n")
    assert (read.failed, json.loads(read.data)["custom_id"]) == (True, "a")
