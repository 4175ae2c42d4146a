"""MTP, EAGLE-3 and DFlash heads on one hybrid target, compared in one sweep."""

import random
from pathlib import Path

import torch

import eagle
from eagle.evaluation import stats
from tests import support
from tests.evaluation.test_replay_command import rounds_in

WORDS = ["one", "two", "three", "four", "five", "six"]


def counting(start):
    return " ".join(WORDS[(start + n) % len(WORDS)] for n in range(8))


def test_one_sweep_compares_three_heads_and_its_replay_gives_the_live_rounds(tmp_path):
    """The target learns to count on from a word, so that there is something to draft."""
    tiny, tokenizer = support.TinyModel(tmp_path, "qwen3.5"), support.byte_tokenizer()
    chats = [support.conversation(word, counting(n)) for n, word in enumerate(WORDS)]
    texts = [tokenizer.apply_chat_template(each["messages"])["input_ids"][:56] for each in chats]
    optimizer, ids = torch.optim.AdamW(tiny.stock.parameters(), 0.01), torch.tensor(texts)
    for _ in range(50):
        tiny.stock(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tiny.stock.save_pretrained("hybrid")
    tokenizer.save_pretrained("hybrid")

    model = eagle.load(base_model_path="hybrid", device="cpu", drafter="none", max_new_tokens=24)
    data = support.write_lines("data.jsonl", random.Random(0).choices(chats, k=24))
    kinds = {"mtp": {}, "eagle3": {"taps": (0, 1, 2)}, "dflash": {"taps": (1, 2), "block_size": 4}}
    for kind, shape in kinds.items():
        settings = {"max_steps": 30, "lr": 0.02, "eval_prompts": 0, "batch_size": 1}
        model.train(data=data, head=kind, output_dir=kind, **shape, **settings)
    asked = [{"question_id": n, "turns": [word, "two"]} for n, word in enumerate(WORDS[:3])]
    asking = {"question_file": support.write_lines("questions.jsonl", asked)}
    grid = {"ea_model_path": list(kinds), "drafter": "head", "levels": 3, "nodes": 8, "width": 3}
    model.sweep(grid, **asking, output_dir="live")
    model.sweep(grid, **asking, output_dir="replayed", replay=True)
    for drafter in ("mtp", "eagle", "dflash"):
        live, replayed = (next(Path(n).glob(f"{drafter}-*.jsonl")) for n in ("live", "replayed"))
        assert stats(live)["tau"] > 1.3
        assert [(t[0], *t[3:]) for t in rounds_in(live)] == [
            (t[0], *t[3:]) for t in rounds_in(replayed)
        ]
        assert support.eagle("equal", live, "live/baseline.jsonl") == 0
