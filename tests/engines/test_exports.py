import json
import subprocess
from pathlib import Path

import pytest
import torch

from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET
from tests.engines.conftest import LEVELS, NEW_TOKENS
from tests.support import eagle, read_lines

HEADS = {
    "eagle3-full": {"head": "eagle3"},
    "eagle3-reduced": {"head": "eagle3", "draft_vocab_size": 4096},
    "peagle": {"head": "peagle", "draft_vocab_size": 4096, "unroll": LEVELS},
    "dspark": {"head": "dspark", "draft_vocab_size": 4096, "block_size": 3, "markov_rank": 32},
}


@pytest.fixture(autouse=True)
def _all_cores(_isolated):
    torch.set_num_threads(2)


def exported(trained, name, engine):
    head = trained(name, **HEADS[name])
    assert eagle("export", head, "--to", engine, "-o", name) == 0
    return head, Path(name).resolve()


def compare(model, head, prompts, engine, tokens, rounds):
    """`tokens` are the engine's answers, which took `rounds` after their first tokens."""
    ours = model.generate(
        prompts, ea_model_path=head, tree="chain", levels=LEVELS, max_new_tokens=NEW_TOKENS
    )
    theirs = sum(len(each) - 1 for each in tokens) / rounds
    same = sum(a.token_ids == b for a, b in zip(ours, tokens, strict=True))
    print(f"\n{engine} {head.name}: tau {theirs:.3f}, ours {ours.tau:.3f}; {same} equal answers")
    assert ours.tau > 1.15  # An engine that misread the head would get about 1.
    assert theirs == pytest.approx(ours.tau, rel=0.05)


@pytest.mark.parametrize("name", ["eagle3-full", "eagle3-reduced", "dspark"])
def test_llama_cpp_accepts_as_much_as_we_do(llama_cpp, model, trained, prompts, name):
    head, folder = exported(trained, name, "llama.cpp")
    target = locate(DEFAULT_TARGET)
    flags = ["--spec-type", f"draft-{HEADS[name]['head']}", "--spec-draft-n-max", LEVELS]
    flags += ["--model-draft", llama_cpp.gguf(folder, target=target)]
    with llama_cpp.serve(llama_cpp.gguf(target), 1024, *flags) as server:
        replies = [server.complete(prompt, NEW_TOKENS) for prompt in prompts]
    tokens = [reply["tokens"] for reply in replies]
    accepted = sum(reply["timings"]["draft_n_accepted"] for reply in replies)
    compare(model, head, prompts, "llama.cpp", tokens, sum(len(t) - 1 for t in tokens) - accepted)


@pytest.mark.parametrize("name", ["eagle3-full", "eagle3-reduced", "peagle"])
def test_vllm_accepts_as_much_as_we_do(vllm_python, model, trained, prompts, name):
    head, folder = exported(trained, name, "vllm")
    job = {"target": str(locate(DEFAULT_TARGET)), "prompts": prompts, "tokens": NEW_TOKENS}
    job["drafter"] = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": LEVELS}
    job["drafter"]["parallel_drafting"] = name == "peagle"
    Path("job.json").write_text(json.dumps(job))
    subprocess.run([vllm_python, Path(__file__).with_name("run_vllm.py")], check=True)
    result = json.loads(Path("result.json").read_text())
    compare(model, head, prompts, "vLLM", result["tokens"], result["rounds"])


def test_llama_cpp_distills_the_same_conversations_on_two_ranks_and_on_one(llama_cpp):
    Path("prompts.txt").write_text("".join(f"Name {n} fruits.\n" for n in range(2, 10)))
    flags = ["distill", "--prompts", "prompts.txt", "--temperature", 0, "--max-new-tokens", 16]
    with llama_cpp.serve(llama_cpp.gguf(locate(DEFAULT_TARGET), "f16"), 1024) as server:
        flags += ["--server", server.url, "--batch-size", 1]
        assert eagle(*flags, "-o", "one.jsonl") == 0
        assert eagle(*flags, "-o", "two.jsonl", "--count", 3) == 0
        assert eagle(*flags, "-o", "two.jsonl", "--num-gpus-total", 2) == 0
    assert Path("one.jsonl").read_text() == Path("two.jsonl").read_text()
    assert all(line["messages"][1]["content"] for line in read_lines("one.jsonl"))
