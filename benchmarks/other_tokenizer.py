"""Compare tau with transformers' for a draft model with another tokenizer
(docs/reference/performance.md).

python benchmarks/other_tokenizer.py HuggingFaceTB/SmolLM2-360M-Instruct distilbert/distilgpt2
"""

import argparse
from contextlib import suppress

import torch
import transformers

from eagle.builder.method import Method
from eagle.evaluation.peers.hf_generate import hf_generate, load_peer
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, TargetOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    models = Models(TargetOptions(options.target, device="cpu"))
    sampling, path = SamplingOptions(max_new_tokens=options.max_new_tokens), options.draft
    drafts = {
        "plain": DraftOptions(drafter="none"),
        "ours, with its schedule": DraftOptions(drafter_path=path, schedule="threshold"),
        "a chain of 5": DraftOptions(drafter_path=path, tree="chain", levels=5),
        "a tree of 8": DraftOptions(drafter_path=path, levels=3, nodes=8, width=3),
    }
    methods = {name: Method(models, draft, sampling) for name, draft in drafts.items()}
    chat, plain = models.target.chat, methods["plain"]
    questions = read_questions(QuestionOptions("mt_bench", question_step=10))
    target, passes = load_peer(models.target, torch.device("cpu"), torch.float32), list[int]()
    target.register_forward_hook(lambda *_: passes.append(1))
    assisted = {
        "assistant_model": transformers.AutoModelForCausalLM.from_pretrained(path),
        "assistant_tokenizer": transformers.AutoTokenizer.from_pretrained(path),
        "tokenizer": chat.tokenizer,
    }
    requests, theirs, their_passes = [], [], 0
    for question in questions:
        request = plain.request(chat.prompt(question.script.history([])))
        passes.clear()
        with suppress(RuntimeError):  # On some texts it gives its draft model an empty input.
            theirs.append(hf_generate(target, plain, request, **assisted)[0])
            requests.append(request)
            their_passes += len(passes)
    print(f"transformers finishes {len(requests)} of {len(questions)}, and only those count")
    wanted = [each.tokens for each in plain.new_engine().generate(requests)]

    def show(name: str, tokens: list[list[int]], passes: int) -> None:
        """The prefill counts as a pass, because transformers drafts for it too."""
        same = sum(map(list.__eq__, tokens, wanted))
        tau = sum(map(len, tokens)) / passes
        print(f"{name}: {tau:.3f} tokens a pass, {same} of {len(wanted)} equal", flush=True)

    show("transformers", theirs, their_passes)
    for name, method in methods.items():
        answers = method.new_engine(max_rows=4).generate(requests)
        show(name, [each.tokens for each in answers], sum(1 + len(each.rounds) for each in answers))


if __name__ == "__main__":
    main()
