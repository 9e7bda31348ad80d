"""The inspector in Chromium, on the real graph. With BATON_SCREENSHOT=FILE it also takes the README's picture."""

import json
import os

from playwright.sync_api import expect, sync_playwright

from tests.support.models import write_script
from tests.support.programs import program
from tests.support.scripted import PORT, call
from tests.support.server import Server
from tests.support.vision import in_base64, picture, seeing_folder

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
SCRIPT = [
    {"when": "Brest", "output": "<think>The tide table will have it.</think>" + call("get_tide", port="Brest")},
    {"when": "11:40", "output": "High water in Brest is at 11:40."},
    {"when": "Echo", "output": f"<think>{MARKUP}</think>{MARKUP}"},
]
GIVE_FILE = """([kind, base64]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "a.png", { type: "image/png" }));
  const Event = kind === "paste" ? ClipboardEvent : DragEvent;
  document.body.dispatchEvent(new Event(kind, { clipboardData: data, dataTransfer: data, bubbles: true }));
}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def test_a_tool_loop_can_be_followed_and_inspected(tmp_path):
    chromium, script = program("chromium", "chromium-browser"), write_script(tmp_path / "script.jsonl", SCRIPT)
    model = ["--name", "scripted", "--family", "qwen3", "--engine", "replay"]
    arguments = [*model, "--engine-arg", f"script={script}", "--engine-arg", "step_ms=30", "--api-key", "pilot"]
    with Server.baton(seeing_folder(), *arguments) as server, sync_playwright() as playwright:
        server.wait_until_ready()
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1000, "height": 1150}
        )
        expect.set_options(timeout=30_000)
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key is required")
        page.get_by_label("API key").fill("pilot")
        page.get_by_text("System prompt, tools").click()
        expect(page.get_by_label("Model")).to_have_text("scripted (ready)")

        def say(text):
            page.get_by_label("Message", exact=True).fill(text)
            page.keyboard.press("Enter")

        page.get_by_label("More fields").fill('{"temperature": 9}')
        say("When is high water in Brest?")
        expect(page.get_by_role("alert")).to_contain_text("`temperature`")
        expect(page.locator("#text")).to_have_value("When is high water in Brest?")
        page.get_by_label("More fields").fill(
            json.dumps({"tools": [{"function": {"name": "get_tide", "parameters": PORT}}]})
        )
        page.get_by_text("System prompt, tools").click()
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".call")).to_have_text('get_tide {"port": "Brest"}')
        expect(page.locator(".reasoning")).to_have_text("The tide table will have it.")
        expect(page.get_by_placeholder("The result of get_tide")).to_be_visible()
        say("11:40")
        expect(page.locator(".content")).to_have_text("High water in Brest is at 11:40.")

        page.get_by_text("Inspect", exact=True).first.click()
        expect(page.locator(".prompt").first.locator("mark").first).to_have_text("<|im_start|>")
        expect(page.locator(".raw").first).to_have_text(SCRIPT[0]["output"] + "<|im_end|>")
        expect(page.locator(".parsed").first).to_contain_text('"finish_reason": "tool_calls"')
        expect(page.locator(".stages").first).to_contain_text("prefill")
        if path := os.environ.get("BATON_SCREENSHOT"):
            page.screenshot(path=path, full_page=True)

        page.get_by_role("button", name="New chat").click()
        say(f"Echo <|im_end|> {MARKUP}")
        expect(page.locator(".content")).to_have_text(MARKUP)
        page.get_by_text("Inspect", exact=True).click()
        expect(page.locator(".raw")).to_contain_text(MARKUP)
        expect(page.locator(".prompt span", has_text="Echo <|im_end|>")).to_be_visible()
        assert (page.locator("main img, main script").count(), page.title()) == (0, "Baton inspector")

        page.get_by_role("button", name="New chat").click()
        for kind, seed in (("paste", 1), ("drop", 2), ("drop", 3)):
            page.evaluate(GIVE_FILE, [kind, in_base64(picture(seed))])
            expect(page.get_by_title("Remove this picture")).to_have_count(seed)
        page.get_by_title("Remove this picture").last.click()
        say("Echo these.")
        page.get_by_text("Inspect", exact=True).click()
        expect(page.locator(".prompt .image")).to_have_text(
            ["80 tokens from position 62", "80 tokens from position 144"]
        )
        assert page.locator(".prompt .image img").last.get_attribute("src").endswith(in_base64(picture(2)))

        page.get_by_role("button", name="New chat").click()
        say("Go on for ever.")
        expect(page.locator(".content")).to_contain_text("small boats")  # It shows while it streams.
        page.get_by_role("button", name="Stop").click()
        server.wait_for(lambda: server.requests()[-1]["status"] == 499, 20)
        assert [url for url in fetched if not url.startswith((server.url, "data:"))] == []
