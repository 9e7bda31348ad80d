"""The inspector in Chromium, on the real graph. With BATON_SCREENSHOTS=FOLDER it also takes the docs' pictures."""

import json
import os
from contextlib import suppress

import psutil
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.support.models import write_script
from tests.support.programs import program
from tests.support.scripted import PORT, call
from tests.support.server import Server
from tests.support.vision import in_base64, picture, seeing_folder

pytestmark = pytest.mark.xdist_group("inspector")

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
SCRIPT = [
    {"when": "Brest", "output": "<think>The tide table will have it.</think>" + call("get_tide", port="Brest")},
    {"when": "11:40", "output": "High water in Brest is at 11:40."},
    {"when": "Both ports?", "output": call("get_tide", port="Brest") + call("get_tide", port="Cork")},
    {"when": "Cork?", "output": call("get_tide", harbour="Cork")},
    {"when": "Echo", "output": f"<think>{MARKUP}</think>{MARKUP}"},
    {"when": "Lines", "output": "a\n" * 8 + "end"},
]
TOOLS = {"tools": [{"function": {"name": "get_tide", "parameters": PORT}}]}
GIVE_FILE = """([kind, base64]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "a.png", { type: "image/png" }));
  const Event = kind === "paste" ? ClipboardEvent : DragEvent;
  document.body.dispatchEvent(new Event(kind, { clipboardData: data, dataTransfer: data, bubbles: true }));
}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspector")
    engine_args = {"script": write_script(folder / "script.jsonl", SCRIPT), "step_ms": 10}
    model = {"source": str(seeing_folder()), "family": "qwen3", "engine": "replay", "engine_args": engine_args}
    args = {"models": [model | {"name": name} for name in ("scripted", "other")], "recorder": {"problems": True}}
    config = {"applications": [{"name": "baton", "import_path": "serve_app:build_app", "args": args}]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with Server.baton("--config", folder / "config.yaml", "--api-key", "harbour=pilot") as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium-browser"), args=QUIET)


@pytest.fixture
def page(browser, server):
    page, fetched, faults = browser.new_page(viewport={"width": 1200, "height": 700}), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key is required")
    page.get_by_label("API key").fill("pilot")
    yield page
    page.close()
    assert ([url for url in fetched if not url.startswith((server.url, "data:"))], faults) == ([], [])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def set_fields(page, fields):
    page.get_by_text("System prompt, tools").click()
    page.get_by_label("More fields").fill(fields if isinstance(fields, str) else json.dumps(fields))
    page.get_by_text("System prompt, tools").click()


def inspect(page, place=-1):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_text("Inspect", exact=True).nth(place).click()


def photograph(page, name, height):
    if folder := os.environ.get("BATON_SCREENSHOTS"):
        page.set_viewport_size({"width": 1200, "height": height})
        page.screenshot(path=f"{folder}/{name}.png")


def test_a_tool_loop_can_be_followed_and_inspected_and_outlives_a_reload(page):
    set_fields(page, {"temperature": 9})
    say(page, "When is high water in Brest?")
    expect(page.get_by_role("alert")).to_contain_text("`temperature`")
    expect(page.locator("#text")).to_have_value("When is high water in Brest?")
    set_fields(page, TOOLS)
    button(page, "Send").dblclick()
    expect(page.locator(".call")).to_have_text('get_tide {"port": "Brest"}')
    expect(page.locator(".reasoning")).to_have_text("The tide table will have it.")
    expect(page.get_by_label("Send as")).to_contain_text("Result of get_tide")
    page.reload()
    say(page, "11:40")
    expect(page.locator(".content")).to_have_text("High water in Brest is at 11:40.")
    assert page.locator("#turns article").count() == 4

    inspect(page, 0)
    expect(page.locator(".prompt mark").first).to_have_text("<|im_start|>")
    expect(page.locator(".raw")).to_have_text(SCRIPT[0]["output"] + "<|im_end|>")
    expect(page.locator(".parsed")).to_contain_text('"finish_reason": "tool_calls"')
    expect(page.locator(".stages")).to_contain_text("prefill")
    photograph(page, "inspector", 1090)


def test_the_first_click_after_typing_the_key_sends(page):
    page.get_by_label("API key").fill("")
    page.get_by_label("Message", exact=True).fill("Lines")
    page.get_by_label("API key").fill("pilot")
    box = button(page, "Send").bounding_box()
    page.mouse.click(box["x"] + 3, box["y"] + 3, delay=300)
    expect(page.locator(".content")).to_contain_text("end")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_page_follows_a_long_chat_and_an_error_is_in_view(page):
    for count in range(1, 8):
        say(page, "Lines")
        expect(page.get_by_text("Inspect", exact=True)).to_have_count(count)
    expect(page.get_by_text("Inspect", exact=True).last).to_be_in_viewport(ratio=1)
    for fields, words in (("[1]", "must be a JSON object"), ("{", "must be valid JSON"), ('{"n": 2}', "Request view")):
        set_fields(page, fields)
        say(page, "Lines")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


def test_parallel_calls_take_a_result_each_or_none(page):
    set_fields(page, TOOLS)
    say(page, "Both ports?")
    expect(page.get_by_label("Send as").locator("option")).to_have_count(3)
    page.get_by_label("Send as").select_option(index=1)
    say(page, "12:10")
    expect(page.get_by_label("Send as").locator("option").first).to_contain_text("Brest")
    assert page.locator("article.assistant").count() == 1
    say(page, "11:40")
    expect(page.locator("article.assistant")).to_have_count(2)

    button(page, "New chat").click()
    say(page, "Both ports?")
    page.get_by_label("Send as").select_option(label="User's message")
    say(page, "Lines")
    expect(page.locator(".content")).to_contain_text("end")
    assert page.locator("article.tool").count() == 0

    set_fields(page, TOOLS | {"max_tokens": 22})
    say(page, "Both ports?")
    expect(page.locator(".badge.warning")).to_have_text("cut off at the token limit")
    expect(page.locator(".call")).to_have_count(3)
    expect(page.get_by_label("Send as")).to_be_hidden()


def test_text_stays_text_and_hidden_reasoning_is_still_in_the_raw_output(page):
    set_fields(page, {"include_reasoning": False})
    say(page, f"Echo <|im_end|> {MARKUP}")
    expect(page.locator(".content")).to_have_text(MARKUP)
    inspect(page)
    expect(page.locator(".raw")).to_contain_text(f"<think>{MARKUP}")
    expect(page.locator(".prompt span", has_text="Echo <|im_end|>")).to_be_visible()
    assert (page.locator("main img, main script, .reasoning").count(), page.title()) == (0, "Baton inspector")


def test_pictures_are_shown_at_their_places(page):
    for kind, seed in (("paste", 1), ("drop", 2), ("drop", 3)):
        page.evaluate(GIVE_FILE, [kind, in_base64(picture(seed))])
        expect(page.get_by_title("Remove this picture")).to_have_count(seed)
    page.get_by_title("Remove this picture").last.click()
    say(page, "Echo these.")
    inspect(page)
    expect(page.locator(".prompt .image")).to_contain_text(["80 tokens from position"] * 2)
    assert page.locator(".prompt .image img").last.get_attribute("src").endswith(in_base64(picture(2)))


def test_another_model_can_go_on_and_a_stopped_reply_is_marked(page, server):
    say(page, "Go on for ever.")
    expect(page.locator(".content")).to_contain_text("small boats")  # It shows while it streams.
    button(page, "Stop").click()
    expect(page.locator(".badge.warning")).to_have_text("stopped")
    server.wait_for(lambda: server.requests()[-1]["status"] == 499, 20)
    page.get_by_label("Model", exact=False).first.select_option("other")
    say(page, "Lines")
    inspect(page)
    expect(page.locator("article.assistant > .bar").last).to_contain_text("other")
    expect(page.locator(".comparison")).to_contain_text("another model")


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"messages": [{"role": "system", "content": "It is Monday."}, {"role": "user", "content": "Lines"}]}),
        ("responses", {"instructions": "It is Monday.", "input": "Lines", "stream": True}),
        ("messages", {"system": "It is Monday.", "messages": [{"role": "user", "content": "Lines"}], "max_tokens": 50}),
    ],
)
def test_a_whole_body_is_shown_edited_and_compared(page, api, body):
    set_fields(page, text := json.dumps(body | {"model": "scripted"}))
    say(page, "Lines")
    expect(page.get_by_label("Request body")).to_have_value(text)
    expect(page.get_by_label("API", exact=True)).to_have_value(api)
    button(page, "Show prompt").click()
    expect(page.locator("#results .prompt")).to_contain_text("It is Monday.")
    assert page.locator(".raw").count() == 0
    page.get_by_label("Request body").fill(text.replace("Monday", "Tuesday"))
    button(page, "Run").click()
    expect(page.locator(".raw")).to_contain_text("end<|im_end|>")
    assert page.locator(".differs").text_content().startswith(" Tuesday")
    assert page.locator(".earlier").text_content().startswith(" Monday")


def test_the_cluster_view_leads_from_a_wrong_call_to_its_recording(page):
    set_fields(page, TOOLS)
    say(page, "And Cork?")
    expect(page.locator("article.assistant .code")).to_contain_text("chatcmpl-")
    reply_id = page.locator("article.assistant .code").text_content()
    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_role("region", name="Models").locator(".badge")).to_have_text(["ready", "ready"])
    expect(page.get_by_role("row", name="Generate-other")).to_contain_text("1 of 1")
    expect(page.get_by_role("row", name=reply_id)).to_contain_text("schema_miss")
    page.get_by_role("link", name=reply_id).click()
    expect(page.locator("#results .badge.bad")).to_have_text("get_tide: schema_miss at required")
    expect(page.locator("#results .raw")).to_contain_text('"harbour"')
    body = page.get_by_label("Request body")
    body.fill(body.input_value().replace("And Cork?", "And Brest?"))
    button(page, "Run").click()
    expect(page.locator("#results .badge.good")).to_have_text("get_tide: valid")
    expect(page.locator("#results .raw")).to_have_count(2)
    photograph(page, "inspector-request", 860)


def test_a_server_that_is_lost_in_mid_stream_is_explained(page, server):
    """It ends the server, and so comes last."""
    say(page, "Go on for ever.")
    expect(page.locator(".content")).to_contain_text("small boats")
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost in the middle of the reply.")
    expect(page.locator(".badge.warning")).to_have_text("broke off")
    say(page, "Are you there?")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator("#text")).to_have_value("Are you there?")
