"""The page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from small_internvl import ROWS_PER_TILE

from .harness import data_url, image_file, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

GIVE_FILE = """([kind, base64]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "given.jpg"));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent("drop", { dataTransfer: data, bubbles: true, cancelable: true })
        : new ClipboardEvent("paste", { clipboardData: data, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*flags, offline])


@pytest.fixture
def page(browser, llm, monkeypatch):
    monkeypatch.setattr(llm.intake, "sampling_defaults", {"max_tokens": 12})
    expect.set_options(timeout=30_000)
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", errors.append)
        yield page
    assert not errors


def give(page, kind, data):
    page.evaluate(GIVE_FILE, [kind, data_url(data).partition(",")[2]])


def ask(page, question):
    """Returns the body that the page sent."""
    page.get_by_label("Question").fill(question)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_dropped_and_pasted_images_show_their_tiles_and_get_the_apis_answer(page, client):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(client.url)
    give(page, "drop", image_file((300, 200)))
    give(page, "paste", image_file((400, 300)))
    expect(page.locator(".tile")).to_have_count(7 + 13)
    expect(page.locator(".overview")).to_have_count(2)
    first = page.locator("figure").first
    expect(first).to_contain_text(f"{7 * ROWS_PER_TILE + 2} tokens · 7 tiles · 300×200")  # noqa: RUF001
    whole, last = first.locator("img").bounding_box(), first.locator(".tile").nth(5).bounding_box()
    assert (last["x"] - whole["x"], last["y"] - whole["y"], last["width"]) == pytest.approx(
        (whole["width"] * 2 / 3, whole["height"] / 2, whole["width"] / 3), abs=3
    )

    for turn, question in enumerate(["<b>What</b> is this?", "And then?"]):
        messages = ask(page, question)["messages"]
        expect(page.locator(".assistant[aria-busy=false]")).to_have_count(turn + 1)
        expected = client.chat(messages=messages, max_tokens=12, ignore_eos=False).json()["choices"][0]["message"]
        assert page.locator(".assistant p").last.text_content() == expected["content"].lstrip() != ""
        assert page.locator(".user p").last.text_content() == question
        assert len(messages) == 2 * turn + 1
    assert all(url.startswith((client.url, "data:")) for url in urls)


def test_a_bad_file_is_reported_and_stop_frees_the_work_and_gives_the_question_back(page, client, pause):
    page.goto(client.url)
    give(page, "drop", b"no image")
    expect(page.get_by_role("alert")).to_contain_text("given.jpg: the file is not an image")
    expect(page.locator("figure")).to_have_count(0)
    ask(page, "Anything?")
    wait_until(lambda: client.metric("num_requests_running"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Question")).to_have_value("Anything?")
    wait_until(lambda: client.metric("queued_requests") == 0)


def test_with_a_key_the_page_asks_for_it_and_then_works(page, serve):
    assert page.goto(serve(api_key=["right"]).url).status == 401
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    page.get_by_label("API key").fill("right")
    page.keyboard.press("Enter")
    ask(page, "Hello")
    expect(page.locator(".assistant")).to_contain_text("answer token")
