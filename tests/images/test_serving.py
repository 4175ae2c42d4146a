"""OpenAI's `image_url` parts, through the `openai` client and the page."""

import json
from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect

from eagle.conversations.images import data_url
from tests.images.test_reading import blank_png, file_of
from tests.images.vision_models import asking, picture
from tests.support import eagle, read_lines

pytestmark = pytest.mark.needs("trl")


def about(url, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def url_of(seed):
    return data_url(file_of(picture(seed)), "image/png")


def ask(server, *messages, **options):
    options = {"temperature": 0, "extra_body": {"return_token_ids": True}} | options
    return server.client.chat.completions.create(model="any", messages=messages, **options)


@pytest.fixture
def server(serve, vision):
    return serve(vision().models, ea_model_path=vision().head, answer_file=Path("log.jsonl"))


def test_each_image_gets_its_own_answer_and_a_follow_up_reuses_it(server, vision):
    for seed in (0, 1):
        first = ask(server, about(url_of(seed)))
        messages = [asking("What?", picture(seed))]
        assert first.choices[0].token_ids == vision().greedy(messages, 12)
        assert first.usage.prompt_tokens == len(vision().prompt(messages))

    answer = {"role": "assistant", "content": first.choices[0].message.content}
    later = [answer, {"role": "user", "content": "Why?"}]
    (image,) = vision().prompt(messages).images
    follow_up = ask(server, about(url_of(1)), *later)
    assert follow_up.usage.prompt_tokens_details.cached_tokens >= image.stop
    other_image = ask(server, about(url_of(2)), *later)
    assert other_image.usage.prompt_tokens_details.cached_tokens <= image.start

    server.stop()
    turns = [line["choices"][0]["per_turn"][0] for line in read_lines("log.jsonl")]
    assert [turn["encoder_time"] > 0 for turn in turns] == [True, True, False, True]
    assert (
        eagle(
            "replay", "log.jsonl", "--drafter", "lookup", "--nodes", 4, "--answer-file", "r.jsonl"
        )
        == 0
    )


def test_only_a_sound_data_url_is_taken(server):
    picture(0).save("private.png")
    path = Path("private.png").absolute()
    refusals = {
        str(path): "data:",
        path.as_uri(): "data:",
        f"{server.url}/health": "never fetched",
        "data:image/png;base64,AAAA": "image 1 is not a JPEG",
        "data:image/png,plain": "not in base64",
        "data:video/mp4;base64,AAAA": "videos are not supported",
        data_url(file_of(picture(0))[:200]): "image 1 is damaged",
        data_url(blank_png(40_000, 25_000)): "over 210,000,000 pixels",
    }
    for url, cause in refusals.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, about(url))
    with pytest.raises(openai.BadRequestError, match="data:"):
        ask(server, {"role": "user", "content": "What?", "images": [str(path)]})
    assert ask(server, about(url_of(0))).choices[0].token_ids


def test_a_body_may_be_large_only_for_its_images(server):
    photograph = file_of(picture(0, (1200, 900)), "BMP")
    assert len(photograph) > 3 * 10**6
    assert ask(server, about(data_url(photograph))).choices[0].token_ids
    for text in ("a" * 3 * 10**6, "data:" + "a" * 3 * 10**6):
        body = json.dumps({"messages": [about(url_of(0), text)]})
        reply = server.http.post(
            "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
        )
        assert reply.status_code == 413


def test_a_served_target_distills_images(server):
    picture(0).save("a.png")
    Path("q.jsonl").write_text('{"image": "a.png", "prompt": "What?"}')
    flags = ["--prompts", "q.jsonl", "--temperature", 0, "--max-new-tokens", 12, "-o", "d.jsonl"]
    assert eagle("distill", "--server", server.url, *flags) == 0
    (line,) = read_lines("d.jsonl")
    assert line["decoded"][0]["token_ids"] == ask(server, about(url_of(0))).choices[0].token_ids


def test_the_page_attaches_an_image_and_keeps_it_for_the_next_turn(server, serve, page):
    for seed in (0, 1):
        picture(seed).save(f"{seed}.png")
    page.goto(server.url)
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Attach an image").click()
    choosing.value.set_files(["0.png", "1.png"])
    page.get_by_role("button", name="Remove image 1").click()

    for number, text in enumerate(["What?", "Why?"], 1):
        page.get_by_label("Your message").fill(text)
        with page.expect_request("**/chat/completions") as asked:
            page.keyboard.press("Enter")
        assert asked.value.post_data_json["messages"][0] == about(url_of(1))
        expect(page.locator(".figures").nth(number - 1)).to_contain_text("its limit")
        page.reload()
        expect(page.locator(".question img")).to_have_js_property("naturalWidth", 100)

    page.goto(serve().url)
    expect(page.locator("#max_tokens")).to_have_value("12")
    expect(page.get_by_role("button", name="Attach an image")).to_be_hidden()
