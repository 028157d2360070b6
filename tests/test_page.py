"""Chromium uses the page at `/` of a real `dwell serve`, whose model recites the replies below."""

import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright

import dwell
import recital

CHROMIUM = os.environ.get("DWELL_CHROMIUM") or shutil.which("chromium")
# Another name for the loopback. A page from it is not a secure context, just as on a phone that calls a desktop.
LAN_NAME = "dwell.internal"
# No other name resolves, so that Chromium reaches no other machine.
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
FLAGS += [f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH, and no DWELL_CHROMIUM"),
    pytest.mark.skipif(dwell.DEVICE != "cpu", reason="the expected tiers of experts are the CPU's"),
]
expect.set_options(timeout=60_000)

KEY, HELLO, CODE = "open sesame", "Hello, **dear** reader.", 'name = "dwell" # ours\nsize = 3'
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
# Version 1 of the format, with every field. Every later release must read it.
EXPORT = Path(__file__).parent / "reference/conversations-v1.json"

Visit = Callable[..., Page]


@pytest.fixture(scope="module")
def elsewhere() -> Iterator[socket.socket]:
    """Another origin, which the model tries to make the page call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory, elsewhere: socket.socket) -> Path:
    other, folder = f"http://127.0.0.1:{elsewhere.getsockname()[1]}", tmp_path_factory.mktemp("page")
    wide = "wide_" * 40
    replies = {
        "hello": HELLO,
        "rich": f"<think>Let me _see_.</think>## Title\n\n|a|{wide}|\n|-|-|\n|1|2|\n\n```toml\n{CODE}\n```\n\n{wide}",
        "markup": f"![cat]({other}/a.png) <img src='{other}/b.png' onerror='document.title=1'> "
        "[click](javascript:alert(1))\n\n<script>document.title=1</script>",
    }
    (folder / "second.gguf").write_bytes(recital.write(folder / "first.gguf", replies).read_bytes())
    return folder


@pytest.fixture(scope="module")
def url(folder: Path) -> Iterator[str]:
    models = ["-m", folder / "first.gguf", "-m", folder / "second.gguf"]
    # The endless reply takes many minutes to fill this context, so it outlasts a slow browser.
    options = ["--threads", 1, "--parallel", 1, "--ctx", 131_072, "--host-memory", 10 * recital.EXPERT_BYTES]
    with dwell.serve(folder / "log", *models, *options, "--api-key", KEY, "--temp", 0.25) as url:
        yield url


@pytest.fixture(scope="module")
def chromium() -> Iterator[Browser]:
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as chromium:
        yield chromium


@pytest.fixture
def visit(chromium: Browser, url: str) -> Iterator[Visit]:
    """Opens the page in a new profile. Any uncaught error or breach of the content security policy fails the test."""
    faults = []

    def visit(address: str = url, *, has_key: bool = True, **options: object) -> Page:
        context = chromium.new_context(**{"viewport": {"width": 1000, "height": 640}} | options)
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        if has_key:
            context.add_init_script(f"if (location.host) sessionStorage.setItem('dwell.key', '{KEY}')")
        page = context.new_page()
        page.goto(address)
        if has_key:
            expect(page.locator("#model option")).to_have_count(2)
        return page

    yield visit
    for context in chromium.contexts:
        context.close()
    assert not faults


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def last_reply(page: Page) -> Locator:
    return page.get_by_role("article", name="Reply").last


def sent(page: Page, action: Callable[[], object], *, ends: bool = True) -> dict[str, Any]:
    """The request for a reply that an action makes."""
    with page.expect_request("**/chat/completions") as request:
        action()
    if ends:
        expect(page.locator("#send")).to_be_visible()
    return request.value.post_data_json


def ask(page: Page, text: str, *, ends: bool = True) -> dict[str, Any]:
    page.get_by_label("Message", exact=True).fill(text)
    return sent(page, lambda: page.keyboard.press("Control+Enter"), ends=ends)


def contents(request: dict[str, Any]) -> list[str]:
    return [message["content"] for message in request["messages"]]


def test_a_reply_has_markdown_highlighted_code_to_copy_and_folded_reasoning(visit: Visit) -> None:
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    ask(page, "rich")
    reply = last_reply(page)
    expect(reply.get_by_role("heading")).to_have_text("Title")
    expect(reply.get_by_role("cell")).to_have_text(["1", "2"])
    expect(reply.locator("pre .string")).to_have_text('"dwell"')
    expect(reply.locator("pre .constant")).to_have_text("3")
    assert reply.locator("pre").text_content() == CODE + "\n"
    button(reply, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    expect(reply.locator("details em")).to_be_hidden()
    reply.get_by_text("Thought for").click()
    expect(reply.locator("details em")).to_have_text("see")
    assert ask(page, "hello")["messages"][1]["reasoning_content"] == "Let me _see_."


def test_a_models_text_is_never_markup_and_loads_nothing(visit: Visit, elsewhere: socket.socket) -> None:
    page = visit()
    ask(page, "markup")
    reply = last_reply(page).locator("> .markdown")
    expect(reply).to_contain_text("<script>document.title=1</script>")
    assert set(reply.evaluate("all => Array.from(all.querySelectorAll('*'), one => one.localName)")) == {
        "p",
        "a",
        "span",
    }
    expect(reply.get_by_role("link")).to_have_text(["cat"])

    # The policy holds on its own, should the page's code ever slip. This tab's breaches are meant.
    tab = page.context.browser.new_page()
    tab.goto(page.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.evaluate("document.body.innerHTML = '<b>'")
    load = "src => new Promise(done => Object.assign(new Image(), {onerror: done, src}))"
    tab.evaluate(load, reply.get_by_role("link").get_attribute("href"))
    with pytest.raises(BlockingIOError):
        elsewhere.accept()


def test_the_keyboard_alone_sends_stops_edits_and_changes_versions(visit: Visit) -> None:
    page = visit()
    keys = page.keyboard
    keys.type("endless")
    keys.press("Enter")
    expect(last_reply(page)).to_contain_text("on and on and on")
    keys.press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped")

    keys.press("ArrowUp")
    keys.press("Shift+Enter")
    keys.type("no more")
    assert contents(sent(page, lambda: keys.press("Enter"))) == ["endless\nno more"]
    expect(last_reply(page).locator("strong")).to_have_text("dear")
    for _ in range(5):
        keys.press("Shift+Tab")
    expect(button(page, "Previous version")).to_be_focused()
    keys.press("Enter")
    expect(last_reply(page)).to_contain_text("on and on")
    expect(button(page, "Next version")).to_be_focused()

    keys.press("Control+Shift+O")
    expect(page.get_by_role("article")).to_have_count(0)
    expect(page.get_by_label("Message", exact=True)).to_be_focused()


def test_the_model_the_system_prompt_and_sampling_reach_the_server_and_outlast_a_reload(visit: Visit) -> None:
    page = visit()
    page.get_by_label("Model").select_option(index=1)
    second = page.get_by_label("Model").input_value()
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Reasoning effort").select_option("Off")
    page.get_by_label("Top-p").fill("7")
    button(page, "Close").click()
    expect(page.get_by_label("Top-p")).to_be_focused()
    page.get_by_label("Top-p").fill("0.5")
    button(page, "Close").click()

    page.reload()
    expect(page.get_by_label("Model")).to_have_value(second)
    request = ask(page, "hello")
    assert request["messages"][0] == {"role": "system", "content": "Be brief."}
    assert request.items() >= {"model": second, "max_tokens": 2, "top_p": 0.5, "reasoning_effort": "none"}.items()
    assert "second" in second
    assert "temperature" not in request
    expect(last_reply(page)).to_contain_text(f"Cut off at the token limit · {second} · 2 tokens")

    button(page, "Settings").click()
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.25")
    button(page, "Reset sampling").click()
    page.keyboard.press("Escape")
    sent(page, button(page, "Continue").click)
    expect(last_reply(page).locator("> .markdown")).to_have_text("Hello, dear" + recital.SEQUEL)
    assert contents(sent(page, button(page, "Regenerate").click)) == ["Be brief.", "hello"]
    expect(last_reply(page)).to_contain_text("Hello, dear reader.2 / 2")


def test_the_picker_lists_the_models_again_on_return_to_the_window(visit: Visit) -> None:
    page = visit()
    picker = page.get_by_label("Model")
    [chosen] = picker.select_option(index=1)
    tasks = {"new": "generate", "embedder": "embed", chosen: "generate"}
    models = [{"id": name, "task": task} for name, task in tasks.items()]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(picker.get_by_role("option")).to_have_text(["new", chosen])
    expect(picker).to_have_value(chosen)


def test_conversations_are_kept_shared_between_tabs_and_can_be_renamed_found_and_deleted(visit: Visit) -> None:
    page = visit()
    ask(page, "about  cats")
    tab = page.context.new_page()
    tab.goto(page.url)
    expect(last_reply(tab)).to_contain_text("dear reader")
    ask(page, "and kittens")
    expect(tab.get_by_role("article")).to_have_count(4)

    button(page, "New chat").click()
    assert contents(ask(page, "about dogs")) == ["about dogs"]
    button(page, "Rename").click()
    page.keyboard.type("Dogs\n")
    titles = tab.locator("#conversations a")
    expect(titles).to_have_text(["Dogs", "about cats"])
    button(page, "Delete").click()
    expect(titles).to_have_text(["about cats"])
    expect(page.get_by_role("article")).to_have_count(0)
    button(page, "Undo").click()
    expect(titles).to_have_count(2)
    tab.get_by_label("Search").fill("KITTENS")
    expect(titles).to_have_text(["about cats"])


def test_an_export_comes_back_whole_and_a_bad_file_changes_nothing(visit: Visit) -> None:
    page = visit()
    text = EXPORT.read_text()

    def upload(text: str, outcome: str) -> None:
        with page.expect_file_chooser() as chooser:
            button(page, "Import").click()
        chooser.value.set_files({"name": "a.json", "mimeType": "application/json", "buffer": text.encode()})
        expect(page.locator("#toast")).to_contain_text(outcome)

    upload(text[:-20], "not JSON, or is cut short")
    upload("[]", "not an export of this page")
    upload(text.replace('"version": 1', '"version": 2', 1), "version 2, which needs a newer Dwell")
    upload(text.replace('"parent": 2', '"parent": 3'), "conversations[0].messages[3].parent is missing or wrong")
    expect(button(page, "Export")).to_be_disabled()
    upload("\ufeff" + text.replace("\n", "\r\n"), "Imported 1 conversation.")
    upload(text, "Imported 0 conversations. Skipped 1")

    page.reload()
    with page.expect_download() as download:
        button(page, "Export").click()
    assert json.loads(download.value.path().read_text()) == json.loads(text)
    upload(text.replace("Paris", "Lyon"), "Imported 1 conversation.")
    expect(page.locator("#conversations a")).to_have_count(2)
    page.locator("#conversations a").first.click()
    assert contents(ask(page, "hello")) == ["Be brief.", "And of Norway?", "Oslo.", "hello"]


def test_the_key_is_asked_for_and_a_failure_can_be_tried_again(visit: Visit) -> None:
    page = visit(has_key=False)
    button(page, "Cancel").click()
    button(page, "Enter the key").click()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("refused that key")).to_be_visible()
    page.get_by_label("Remember").check()
    page.get_by_label("API key", exact=True).fill(f" {KEY} ")
    button(page, "Connect").click()
    expect(page.locator("#banner")).to_be_hidden()

    tab = page.context.new_page()
    tab.goto(page.url)
    expect(tab.locator("#model option")).to_have_count(2)
    tab.context.set_offline(True)
    ask(tab, "hello")
    expect(last_reply(tab)).to_contain_text("The server does not answer.")
    tab.context.set_offline(False)
    sent(tab, button(tab, "Regenerate").click)
    expect(last_reply(tab).locator("strong")).to_have_text("dear")
    expect(last_reply(tab).locator(".error")).to_be_hidden()

    tab.get_by_label("Message", exact=True).evaluate("field => field.value = 'x'.repeat(140_000)")
    tab.keyboard.press("Enter")
    expect(last_reply(tab).locator(".error")).to_contain_text("131072")
    button(tab, "Settings").click()
    button(tab, "Forget the API key").click()
    expect(tab.get_by_role("dialog", name="needs an API key")).to_be_visible()


def test_the_status_view_follows_the_queue_the_speed_and_the_experts(visit: Visit, folder: Path) -> None:
    page = visit()
    name = ask(page, "endless", ends=False)["model"]
    expect(last_reply(page)).to_contain_text("on and")
    button(page, "New chat").click()
    ask(page, "hello", ends=False)
    page.get_by_role("link", name="Status").click()
    panel = page.get_by_role("article").filter(has=page.get_by_role("heading", name=name))

    def card(title: str) -> Locator:
        return panel.get_by_role("region", name=title)

    expect(card("Requests")).to_contain_text("1 running1 queued")
    expect(card("Decode").locator("strong")).to_have_text(re.compile("^[1-9]"))
    expect(card("Decode")).to_contain_text(re.compile(r"[1-9]\d*% of .+ drafted tokens accepted"))
    expect(card("KV cache")).to_contain_text(re.compile("In use [1-9]"))
    expect(card("Memory")).to_contain_text("Experts 7.5 MiB")
    expect(card("Experts").get_by_role("listitem")).to_contain_text(["RAM 10 experts", "Disk 14 experts"])

    page.get_by_role("link", name="endless").click()
    button(page, "Stop").click()
    page.get_by_role("link", name="Status").click()
    expect(panel).to_contain_text("Idle")
    status = page.request.get(page.url.split("#")[0] + "page/status", headers={"x-api-key": KEY}).json()
    (model,) = [model for model in status["models"] if model["name"] == name]
    layers = model["experts"]["layers"]
    assert len({sum(layer["uses"]) for layer in layers}) == 1
    canvas = card("Experts").get_by_role("application")
    for key in ["ArrowDown", "ArrowRight", "ArrowRight"]:
        canvas.press(key)
    tier = {"h": "RAM", "d": "Disk"}[layers[1]["tiers"][2]]
    expect(card("Experts")).to_contain_text(f"Layer 1, expert 2 · {tier} · {layers[1]['uses'][2]:,} token")

    # What is painted in the middle of each cell of a layer: blue for RAM, and the more opaque the more it is used.
    pixels = canvas.evaluate("""canvas => Array.from({length: 8}, (_, expert) => Array.from(
        canvas.getContext('2d').getImageData(26 + 48 * expert + 24, 18 + 48 + 24, 1, 1).data))""")
    assert "".join("h" if blue > red else "d" for red, _, blue, _ in pixels) == layers[1]["tiers"]
    strengths = [alpha for _, (*_, alpha) in sorted(zip(layers[1]["uses"], pixels, strict=True), key=lambda x: x[0])]
    assert strengths == sorted(strengths)
    assert strengths[0] < strengths[-1]
    assert "/page/status 200" not in (folder / "log").read_text()


def test_a_step_that_spans_several_samples_has_its_true_speed(visit: Visit, url: str) -> None:
    page = visit()
    ask(page, "hello")
    (model, *_) = page.request.get(f"{url}/page/status", headers={"x-api-key": KEY}).json()["models"]
    # A real step cannot be made to last for a set time. This one computes 512 tokens from second 0 to second 4.
    samples = [(0, 0), (2, 0), (4, 512)]

    def answer(route: Route) -> None:
        if samples:
            seconds, tokens = samples.pop(0)
            route.fulfill(json={"seconds": seconds, "models": [model | {"running": 1, "prefilled_tokens": tokens}]})
        else:
            route.abort()

    page.route("**/page/status", answer)
    page.get_by_role("link", name="Status").click()
    expect(page.get_by_text("The server does not answer.")).to_be_visible()
    expect(page.get_by_role("region", name="Prefill")).to_contain_text("128 tokens/s")


def test_a_phone_fits_everything_and_copies_over_plain_http_in_either_theme(visit: Visit, url: str) -> None:
    page = visit(url.replace("127.0.0.1", LAN_NAME), color_scheme="dark", **PHONE)
    assert not page.evaluate("isSecureContext")
    field = page.get_by_label("Message", exact=True)
    field.fill("rich")
    sent(page, button(page, "Send").tap)
    button(page, "Copy code").tap()
    for key in ["Control+V", "Enter"]:
        field.press(key)
    expect(field).to_have_value(CODE + "\n")

    overflows = "[...document.querySelectorAll('html, main, #scroller, #status')].some(e => e.scrollWidth > 360)"
    expect(last_reply(page).locator("> .markdown > p")).to_contain_text("wide_")
    assert not page.evaluate(overflows)
    page.get_by_role("link", name="Status").tap()
    expect(page.get_by_role("application").first).to_be_visible()
    assert not page.evaluate(overflows)
    button(page, "Conversations").tap()
    page.get_by_role("link", name="rich").tap()
    expect(button(page, "New chat")).to_be_hidden()

    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 28)")
    button(page, "Settings").tap()
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
