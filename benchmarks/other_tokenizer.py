"""Compare our tau with transformers', for a draft model with another tokenizer than its target.

    python benchmarks/other_tokenizer.py HuggingFaceTB/SmolLM2-360M-Instruct distilbert/distilgpt2

The figure is tokens for each forward pass of the target. The prefill counts as a pass, because
transformers drafts for it too. docs/reference/performance.md holds the results.
"""

import argparse
from typing import NamedTuple

import torch
import transformers

from eagle.builder.method import Method
from eagle.core.records import Request
from eagle.evaluation.peers.hf_generate import hf_generate, load_peer
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, TargetOptions


class Answer(NamedTuple):
    tokens: list[int]
    passes: int
    """The number of the target's forward passes that the answer took."""


def answer_with_transformers(
    plain: Method, draft_path: str, requests: list[Request]
) -> list[tuple[Request, Answer]]:
    """Run transformers' assisted generation. Return the requests that it finishes, with answers."""
    target = plain.models.target
    model = load_peer(target, torch.device("cpu"), torch.float32)
    calls: list[None] = []  # This gets one entry for each forward pass of the target.
    model.register_forward_hook(lambda *_: calls.append(None))
    assistant_options = {
        "assistant_model": transformers.AutoModelForCausalLM.from_pretrained(draft_path),
        "assistant_tokenizer": transformers.AutoTokenizer.from_pretrained(draft_path),
        "tokenizer": target.chat.tokenizer,
    }

    finished = []
    for request in requests:
        calls.clear()
        try:
            tokens = hf_generate(model, plain, request, **assistant_options)[0]
        except RuntimeError:
            continue  # On some texts, transformers gives its draft model an empty input.
        finished.append((request, Answer(tokens, passes=len(calls))))
    return finished


def answer_with_ours(method: Method, requests: list[Request]) -> list[Answer]:
    generations = method.new_engine(max_rows=4).generate(requests)
    return [Answer(answer.tokens, passes=1 + len(answer.rounds)) for answer in generations]


def print_row(name: str, answers: list[Answer], expected_tokens: list[list[int]]) -> None:
    pairs = zip(answers, expected_tokens, strict=True)
    num_equal = sum(answer.tokens == expected for answer, expected in pairs)
    tokens = sum(len(answer.tokens) for answer in answers)
    passes = sum(answer.passes for answer in answers)
    print(
        f"{name}: {tokens / passes:.3f} tokens a pass, {num_equal} of {len(answers)} equal",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="The target model.")
    parser.add_argument("draft", help="The draft model.")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()

    models = Models(TargetOptions(options.target, device="cpu"))
    sampling = SamplingOptions(max_new_tokens=options.max_new_tokens)
    drafts = {
        "plain": DraftOptions(drafter="none"),
        "ours, with its schedule": DraftOptions(drafter_path=options.draft, schedule="threshold"),
        "a chain of 5": DraftOptions(drafter_path=options.draft, tree="chain", levels=5),
        "a tree of 8": DraftOptions(drafter_path=options.draft, levels=3, nodes=8, width=3),
    }
    methods = {name: Method(models, draft, sampling) for name, draft in drafts.items()}
    plain = methods["plain"]

    questions = read_questions(QuestionOptions("mt_bench", question_step=10))
    prompts = [models.target.chat.prompt(question.script.history([])) for question in questions]
    all_requests = [plain.request(prompt) for prompt in prompts]
    finished = answer_with_transformers(plain, options.draft, all_requests)
    print(f"transformers finishes {len(finished)} of {len(questions)}, and only those count")

    requests = [request for request, _ in finished]
    expected_tokens = [answer.tokens for answer in plain.new_engine().generate(requests)]
    print_row("transformers", [answer for _, answer in finished], expected_tokens)
    for name, method in methods.items():
        print_row(name, answer_with_ours(method, requests), expected_tokens)


if __name__ == "__main__":
    main()
