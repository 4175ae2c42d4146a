"""The page, in a real browser."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from eagle.engine.stopwatch import Stopwatch
from eagle.models.tuned_decoder import TunedDecoder
from eagle.registry import REGISTRY
from tests import support

PHONE = {"width": 390, "height": 844}
HTML = "<img/src=x/onerror=alert(1)><b>bold</b>"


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
        server.wait_for("num_requests_waiting", 1)
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Your message")).to_have_value("t9")
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    server.wait_for("request_success_total", 1)
    server.stop()
    say(page, "t5")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Your message")).to_have_value("t5")


def spelling(words):
    """The toy target, whose token i is now written `words[i]`."""
    folder = shutil.copytree(support.TOY / "target", Path("spelling"))
    stored = json.loads((folder / "tokenizer.json").read_text())
    renamed = {words.get(n, name): n for name, n in stored["model"]["vocab"].items()}
    stored["model"] |= {"vocab": renamed, "unk_token": next(iter(renamed))}
    stored["decoder"] = {"type": "ByteFallback"}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return support.load_models(folder)


def answered(page, count=1):
    expect(page.get_by_role("button", name="Run without speculation")).to_have_count(count)


def background(locator):
    return locator.evaluate("node => getComputedStyle(node).backgroundColor")


def test_html_in_a_prompt_an_answer_or_a_tree_stays_text(serve, page):
    models = spelling({n: f"{HTML}{n}" for n in range(96)})
    page.goto(serve(models, ea_model_path=support.TOY / "eagle1", nodes=3).url)
    say(page, HTML)
    answered(page)
    page.locator(".round").first.click()
    expect(page.locator("#round-tree")).to_contain_text("<b>bold</b>")
    assert page.locator(".question").text_content() == HTML
    assert page.locator(".text").text_content().count(HTML) == 12
    page.reload()
    answered(page)
    assert page.locator("img, b").count() == 0


def test_parts_of_characters_can_be_clicked_and_arabic_keeps_clear_of_its_number(serve, page):
    """The toy's answer begins with the tokens 2, 59, 66 and 15."""
    words = {2: "<0xE7>", 59: "<0x8C>", 66: "<0xAB>"}
    words |= {
        n: f"مرحبا{chr(0x628 + n // 10)}{chr(0x628 + n % 10)}"
        for n in range(10, 96)
        if n not in (*words, 88)
    }
    page.goto(serve(spelling(words), drafter="lookup", nodes=2, max_new_tokens=12).url)
    say(page, "t9 t88 t8")
    answered(page)
    assert page.locator(".text").text_content().startswith("猫")
    assert all(each.bounding_box()["width"] > 3 for each in page.locator(".round").all())
    labels = []
    for number in range(2):
        page.locator(".round").nth(number).click()
        labels += page.locator(
            "#round-tree .taken > .node bdi, #round-tree .own"
        ).all_text_contents()
    assert labels == ["<0xE7>", "<0x8C>", "<0x8C>", "猫"]
    page.locator(".round", has=page.locator(".lookup")).first.click()
    node = page.locator("#round-tree .node[data-colour]").first
    text, number = (node.locator(part).bounding_box() for part in ("bdi", "small"))
    assert "مرحبا" in node.text_content()
    assert text["x"] + text["width"] < number["x"]
    assert background(node) == background(page.locator("#legend .lookup"))


def test_a_message_that_fails_and_the_text_typed_since_both_survive_and_so_does_a_reload(
    serve, page
):
    server = serve(nodes=3)
    page.goto(server.url)
    expect(page.locator("#intro")).to_contain_text(
        re.compile("colour.*Tau is.*node's number", re.S)
    )
    say(page, "t9 t88 t8")
    answered(page)
    before = page.locator("main").inner_html()
    with server.paused():
        say(page, "t3")
        server.wait_for("num_requests_waiting", 1)
        page.keyboard.type("t4")
        page.keyboard.press("Escape")
        expect(page.get_by_label("Your message")).to_have_value("t3\n\nt4")
    page.reload()
    expect(page.get_by_label("Your message")).to_have_value("t3\n\nt4")
    assert page.locator("main").inner_html() == before
    with page.expect_request("**/chat/completions") as asked:
        say(page, "t5")
    assert len(asked.value.post_data_json["messages"]) == 3
    answered(page, 2)
    page.get_by_role("button", name="New conversation").click()
    page.reload()
    assert page.locator(".question").count() == 0


def test_a_comparison_that_ends_leaves_the_focus_where_the_user_types(serve, page):
    server = serve(nodes=3)
    page.goto(server.url)
    say(page, "t9")
    answered(page)
    with server.paused():
        page.get_by_role("button", name="Run without speculation").click()
        page.get_by_label("Your message").click()
    expect(page.locator(".figures").last).to_contain_text("the same text")
    expect(page.get_by_label("Your message")).to_be_focused()


@pytest.mark.parametrize(
    "size", [(1280, 720), (390, 844), pytest.param((667, 375), marks=pytest.mark.slow)], ids=str
)
def test_the_accepted_path_is_in_view_in_its_drafters_colours(serve, page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(serve(drafter="eagle+lookup", tree="dynamic", max_new_tokens=40).url)
    say(page, "t9 t88 t8")
    answered(page)
    page.locator(".text").focus()
    for each in page.locator(".round").all():
        page.keyboard.press("ArrowRight")
        path = page.locator("#round-tree .taken > .node, #round-tree .own").all()
        for node in path:
            expect(node).to_be_in_viewport(ratio=0.99)
        assert list(map(background, path[1:])) == list(map(background, each.locator("span").all()))
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_a_key_and_a_full_context_get_messages_that_a_person_can_act_on(serve, page):
    page.goto(serve(api_key="secret", nodes=3, context_length=20).url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key. Enter it below")
    page.get_by_label("API key").fill("猫")
    say(page, "t9")
    expect(page.get_by_role("alert")).to_contain_text("API key is wrong")
    page.get_by_label("API key").fill(' \u200b"Bearer secret" ')
    say(page, "t1 " * 30)
    expect(page.get_by_role("alert")).to_contain_text("message is too long")
    say(page, "t9")
    answered(page)
    say(page, "t1 " * 9)
    expect(page.get_by_role("alert")).to_contain_text("Choose New conversation")
    say(page, "t1 " * 30)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model, even by itself")
    expect(page.get_by_role("alert")).not_to_contain_text("New conversation")
    assert page.locator(".question").count() == 1


def test_the_header_follows_a_restart_with_another_method(serve, page):
    first = serve(nodes=3)
    page.goto(first.url)
    expect(page.locator("#method")).to_contain_text("eagle, ")
    first.stop()
    serve(drafter="none", port=int(first.url.rpartition(":")[2]), max_new_tokens=5)
    say(page, "t9")
    expect(page.locator(".figures")).to_contain_text("5 tokens")
    expect(page.locator("header")).to_contain_text(
        re.compile(r"plain decoding\s+Earned by the target")
    )


def test_the_page_follows_a_dark_system(serve, page):
    page.emulate_media(color_scheme="dark")
    page.goto(serve(drafter="eagle+lookup", nodes=3).url)
    expect(page.locator("#legend span")).to_have_count(3)
    for each in page.locator("body, #legend span").all():
        assert support.is_dark(background(each))
        assert not support.is_dark(each.evaluate("node => getComputedStyle(node).color"))


def test_line_breaks_that_the_content_holds_back_are_not_shown_twice(serve, page):
    """The toy's answer begins with the tokens 2, 59, 66 and 15."""
    server = serve(spelling({59: "<0x0A>"}), drafter="none", max_new_tokens=4)
    page.goto(server.url)
    say(page, "t9 t88 t8")
    expect(page.locator(".figures")).to_contain_text("its limit")
    assert page.locator(".text").text_content() == "t2\nt66t15"


def test_a_full_context_and_the_token_limit_each_name_themselves(serve, page):
    page.goto(serve(nodes=3, context_length=20).url)
    say(page, "t9")
    answered(page)
    say(page, "t3")
    answered(page, 2)
    first, second = page.locator(".figures").all_text_contents()
    assert "reached its limit of 12 tokens" in first
    assert "context is full" in second
    assert "limit" not in second


def compare_last(page):
    """Run the last answer without speculation, and return the page's verdict."""
    verdicts = page.locator(".verdict").count()
    page.get_by_role("button", name="Run without speculation").last.click()
    expect(page.locator(".verdict")).to_have_count(verdicts + 1)
    return page.locator(".verdict").last.text_content()


@pytest.fixture
def _scripted_clock(monkeypatch):
    """Reading a prompt's token takes a second, and verifying a node takes a hundredth of that."""
    now = [0.0]
    forward = TunedDecoder.forward

    def timed_forward(decoder, batch):
        now[0] += batch.tokens.numel() / (1 if batch.counts else 100)
        return forward(decoder, batch)

    monkeypatch.setattr(TunedDecoder, "forward", timed_forward)
    monkeypatch.setattr(Stopwatch, "_mark", lambda stopwatch: now[0])


@pytest.mark.usefixtures("_scripted_clock")
def test_a_comparison_on_the_fifth_turn_gives_speculation_no_credit_for_a_cached_prompt(
    serve, page
):
    page.goto(serve(tree="chain", levels=3, answer_file="log.jsonl").url)
    for turn in range(1, 6):
        say(page, f"t{turn} " * 20)
        answered(page, turn)
    expect(page.locator(".request").last).to_contain_text("of them cached")
    verdict = compare_last(page)

    rounds = support.read_lines("log.jsonl")[4]["choices"][0]["per_turn"][0]["rounds"]
    speedup = 11 * 0.01 / sum(rounds["round_time"])  # Plain decoding takes 11 rounds of one token.
    assert 0.25 <= speedup < 1  # A round verifies four tokens, and yields fewer.
    assert f"the same text. Speculation decoded at {speedup:.2f}x" in verdict
    expect(page.locator(".plain .figures")).to_contain_text("100.0 tokens/s")


def test_an_answer_that_shared_the_server_is_not_timed_or_compared(serve, page):
    server = serve(nodes=3)
    page.goto(server.url)
    with server.paused():
        say(page, "t9")
        server.wait_for("num_requests_waiting", 1)
        other = server.complete("t5", stream=True)
    list(other)
    answered(page)
    expect(page.locator(".figures")).not_to_contain_text("tokens/s")
    assert "not compared, because the server had other requests" in compare_last(page)


def test_runs_from_before_and_after_a_restart_are_not_compared(serve, page):
    first = serve(nodes=3)
    page.goto(first.url)
    say(page, "t9")
    answered(page)
    first.stop()
    serve(nodes=3, port=int(first.url.rpartition(":")[2]))
    assert "not compared, because the server has restarted" in compare_last(page)


def test_a_reload_keeps_the_sampling_and_the_comparisons(serve, page):
    page.goto(serve(nodes=3).url)
    say(page, "t9")
    answered(page)
    chosen = {"Temperature": "0.7", "Top-p": "0.9", "Token limit": "5", "Seed": "42"}
    for label, value in chosen.items():
        page.get_by_label(label).fill(value)
    say(page, "t3")
    answered(page, 2)
    page.get_by_label("Temperature").fill("1.5")  # A comparison repeats its answer's own sampling.
    assert "the same text" in compare_last(page)
    before = page.locator("main").inner_html()

    page.reload()
    expect(page.locator("#legend")).to_contain_text("the target")
    assert page.locator("main").inner_html() == before
    samplings = [text.split(" · ")[0] for text in page.locator(".request").all_text_contents()]
    assert samplings == ["temperature 0 (greedy)", *["temperature 0.7, top-p 0.9, seed 42"] * 2]
    with page.expect_request("**/chat/completions") as asked:
        say(page, "t5")
    sent = asked.value.post_data_json
    assert [sent[name] for name in ("temperature", "top_p", "max_tokens", "seed")] == [
        1.5,
        0.9,
        5,
        42,
    ]


@pytest.mark.parametrize(
    ("label", "typed"),
    [
        ("Temperature", "-1"),  # This number is out of range.
        ("Seed", "1e"),  # This text is not a number.
        pytest.param("Top-p", "2", marks=pytest.mark.slow),
        pytest.param("Token limit", "1.5", marks=pytest.mark.slow),
    ],
)
def test_an_invalid_setting_opens_the_settings_and_is_named(serve, page, label, typed):
    page.set_viewport_size(PHONE)
    page.goto(serve(nodes=3).url)
    expect(page.locator("#max_tokens")).to_have_value("12")
    page.get_by_text("Settings").click()
    field = page.get_by_label(label)
    field.clear()
    field.press_sequentially(typed)
    page.get_by_text("Settings").click()
    expect(field).to_be_hidden()
    page.get_by_label("Your message").fill("t9")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text(f"{label} is not valid")
    expect(field).to_be_focused()
    expect(field).to_be_in_viewport()
    field.fill("1")
    page.get_by_role("button", name="Send").click()
    answered(page)


def test_on_a_phone_every_term_is_explained_and_the_tree_closes(serve, page):
    page.set_viewport_size(PHONE)
    page.goto(serve(drafter="eagle+lookup", nodes=3).url)
    say(page, "t9 t88 t8")
    answered(page)
    height = page.locator("main").bounding_box()["height"]
    for close in (page.get_by_label("Close the tree").click, lambda: page.keyboard.press("Escape")):
        page.locator(".round").first.click()
        expect(page.locator("#round-tree .node").first).to_be_in_viewport()
        close()
        expect(page.locator("#round-tree")).to_be_hidden()
        expect(page.locator(".text")).to_be_focused()
        assert page.locator("main").bounding_box()["height"] == height

    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#intro strong")).to_have_text("earned")
    expect(page.locator("#intro strong")).to_be_in_viewport()
    meanings = {"eagle": "hidden states", "lookup": "copies", "<0xE7>": "one byte of a character"}
    for term, meaning in meanings.items():
        expect(page.locator(f"#intro dt:has-text('{term}') + dd")).to_contain_text(meaning)
    expect(page.locator("#intro dt:has(.blank) + dd")).to_contain_text("part of a character")


def test_every_built_in_drafter_has_an_explanation():
    script = (support.ROOT / "eagle/serve/page/header.js").read_text()
    # --drafter head takes the name of its head's kind.
    assert set(re.findall(r"^  (\w+): ", script, re.MULTILINE)) >= {*REGISTRY["drafter"]} - {"head"}
