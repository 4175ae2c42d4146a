"""Real models: SmolLM2-135M-Instruct, the default target, with real heads; and GPT-2."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from eagle.evaluation import gen_ea_alpha, stats
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.heads.storage import BUNDLED_HEAD
from eagle.options import DEFAULT_TARGET
from tests import support
from tests.support import make_engine, make_request, run

pytestmark = pytest.mark.pretrained
QUESTIONS = ["Name three uses of copper.", "Write a Python function that reverses a list.", "Hi"]
TOKENS = 40
END_OF_TURN = 2
FIRST_HEADS_ANSWERS = support.ROOT / "tests/data/format-1/answers-first-bundled-head.jsonl"
SHORT_RUN = ["--answer-file=answers.jsonl", "--max-new-tokens=8", "--tree=chain", "--levels=2"]


def prompt(models, question):
    return models.target.chat.prompt([{"role": "user", "content": question}]).tokens


@pytest.fixture(scope="module")
def models():
    return support.load_models(DEFAULT_TARGET)


@pytest.fixture(scope="module")
def requests(models):
    return [make_request(prompt(models, text), TOKENS, seed) for seed, text in enumerate(QUESTIONS)]


@pytest.fixture(scope="module")
def stock_answers(requests):
    stock = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype=torch.float32)
    return [support.stock_greedy(stock, request.prompt, TOKENS) for request in requests]


@pytest.mark.parametrize("tree", support.TREES)
def test_greedy_ids_equal_stock_generate_batched_and_not(models, requests, stock_answers, tree):
    engine = make_engine(models, None, tree)
    batched = engine.generate(requests)
    assert [generation.tokens for generation in batched] == stock_answers
    assert [engine.generate([request])[0].tokens for request in requests] == stock_answers
    assert {generation.stop_reason for generation in batched} == {"eos", "max_new_tokens"}


def test_one_seed_gives_plain_samplings_tokens(models, requests, stock_answers):
    plain, tree = (
        [g.tokens for g in make_engine(models, None, name, temperature=0.8).generate(requests)]
        for name in ("plain", "dynamic")
    )
    assert tree == plain != stock_answers


def test_the_bundled_head_is_small_and_accepted(models, requests):
    assert sum(file.stat().st_size for file in BUNDLED_HEAD.iterdir()) <= 12e6
    generations = make_engine(models, None, "dynamic").generate(requests)
    assert pool(Totals.of(generation, 0) for generation in generations).tau > 2


def test_answers_of_an_earlier_bundled_head_open_and_are_not_resumed(capsys):
    file = Path(shutil.copy(FIRST_HEADS_ANSWERS, "answers.jsonl"))
    stored = file.read_bytes()
    assert stats(file)["turns"] == 2
    refusal = support.refusal(capsys, "eval", *SHORT_RUN, "--question-end", 2)
    assert "the bundled head of another version" in refusal
    assert "--ea-model-path" in refusal
    assert file.read_bytes() == stored


@pytest.mark.slow
def test_answers_of_the_bundled_head_resume_with_a_copy_of_it():
    assert support.eagle("eval", *SHORT_RUN, "--question-end", 1) == 0
    copy = shutil.copytree(BUNDLED_HEAD, "head")
    assert support.eagle("eval", *SHORT_RUN, "--question-end", 2, "--ea-model-path", copy) == 0
    assert stats("answers.jsonl")["turns"] == 4


def test_gen_ea_alpha_needs_no_model_no_head_and_no_question_file():
    assert gen_ea_alpha.main(["--question-end", "1", "--max-new-tokens", "12"]) == 0
    summary = stats("demo/SmolLM2-135M-Instruct-eagle-chain-temperature-0.0.jsonl")
    assert (summary["turns"], summary["alpha_kind"], len(summary["n_alpha"])) == (2, "chain", 5)


# The first four cases are two questions, each with both sizes of tree.
@pytest.mark.parametrize(
    "number", [*range(4), *(pytest.param(number, marks=pytest.mark.slow) for number in range(4, 8))]
)
def test_each_round_accepts_what_upstream_accepts_with_the_reference_head(models, number):
    head = support.shared("reference/smollm2-135m-head")
    case = support.read_lines(head / "expected.jsonl")[number]
    questions = support.read_lines(support.shared("data/mt_bench/question.jsonl"))
    (question,) = (each for each in questions if each["question_id"] == case["question_id"])
    tree = {name: case[name] for name in ("total_token", "depth", "top_k")}
    # Upstream drafts a whole tree up to its limit and past it, so ours needs room to do so too.
    generation = run(make_engine(models, head, tree), prompt(models, question["turns"][0]), 104)
    theirs = case["output"]
    if END_OF_TURN in theirs:  # it runs past an EOS too
        theirs = theirs[: theirs.index(END_OF_TURN) + 1]
    assert generation.tokens[: len(theirs)] == theirs
    rounds = len(case["accepted"]) - 1
    assert [each.accepted for each in generation.rounds[:rounds]] == case["accepted"][:rounds]


@pytest.mark.parametrize(
    "tree",
    [
        {"nodes": 12, "levels": 4, "width": 3},
        pytest.param({"schedule": "adaptive"}, marks=pytest.mark.slow),
    ],
)
def test_gpt2_drafted_by_distilgpt2_gives_stock_generates_ids(tree):
    models = support.load_models("openai-community/gpt2", chat_template=Path("plain"))
    requests = [make_request(prompt(models, text), 24) for text in QUESTIONS[:2]]
    engine = make_engine(models, None, {"drafter_path": "distilbert/distilgpt2", **tree})
    answers = engine.generate(requests)
    stock = models.decoder.model
    assert [each.tokens for each in answers] == [
        support.stock_greedy(stock, request.prompt, 24) for request in requests
    ]
    assert pool(Totals.of(each, 0) for each in answers).tau > 1.5


def test_llama_cpp_is_timed_on_the_same_model(models, requests, stock_answers, tmp_path):
    if not os.environ.get("EAGLE_LLAMA_CPP"):
        pytest.skip("EAGLE_LLAMA_CPP does not name a checkout of llama.cpp that has been built")
    checkout = LlamaCheckout(Path(os.environ["EAGLE_LLAMA_CPP"]), tmp_path)
    with checkout.serve(checkout.gguf(models.target.folder), 256) as server:
        answers = [server.generate(request)[0] for request in requests]
    # Its float16 arithmetic may swap a near tie later on.
    assert [tokens[:8] for tokens in answers] == [tokens[:8] for tokens in stock_answers]
