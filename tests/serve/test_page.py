"""The page, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import support

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
HTML = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    yield page
    page.close()
    assert not faults


def say(page, text):
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_its_trees_and_a_comparison(serve, page):
    server = serve(drafter="eagle+lookup", nodes=6, max_new_tokens=60)
    page.goto(server.url)
    expect(page.locator("#max_tokens")).to_have_value("60")
    say(page, "t9 t88 t8")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"60 tokens · tau .*its limit"))
    first = server.chat("t9 t88 t8").choices[0].message.content
    assert page.locator(".text").text_content() == first
    assert all(page.locator(f".text .{source}").count() for source in ("head", "lookup", "target"))

    page.locator(".round").nth(1).click()
    expect(page.locator("#round-summary")).to_contain_text("Round 2:")
    page.keyboard.press("ArrowLeft")
    summary = re.match(r"Round 1: (\d) of 6", page.locator("#round-summary").text_content())
    assert page.locator("#round-tree .taken").count() == 1 + int(summary[1])
    assert page.locator("#round-tree .node").count() == 1 + 6 + 1

    page.get_by_role("button", name="Run without speculation").click()
    expect(page.locator(".figures").last).to_contain_text(re.compile("tau 1.00 .* the same text"))
    with page.expect_request("**/chat/completions") as asked:
        say(page, "t3")
    assert [each["content"] for each in asked.value.post_data_json["messages"]][1:] == [first, "t3"]
    expect(page.locator(".figures").last).to_contain_text("its limit")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_waiting_stopping_and_a_server_that_has_gone(serve, page):
    server = serve(api_key="secret")
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    with server.paused():
        say(page, "t9")
        expect(page.get_by_role("status")).to_contain_text("Waiting")
        server.wait_for("num_requests_running", 1)
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Your message")).to_have_value("t9")
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    server.wait_for("request_success_total", 1)
    server.stop()
    say(page, "t5")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Your message")).to_have_value("t5")


def test_html_in_a_prompt_an_answer_or_a_tree_stays_text(serve, page, tmp_path):
    model = support.TinyModel(tmp_path, "llama")
    chat = model.models.target.chat
    chat.decode = lambda tokens, **_: HTML * len(tokens)  # Every token now spells the markup.
    page.goto(serve(model.models, ea_model_path=model.head_folder, nodes=3).url)
    say(page, HTML)
    expect(page.locator(".figures")).to_contain_text("its limit")
    page.locator(".round").first.click()
    expect(page.locator("#round-tree")).to_contain_text("<b>bold</b>")
    assert page.locator(".question").text_content() == HTML
    assert page.locator(".text").text_content() == HTML * 12
    assert page.locator("img, b").count() == 0
