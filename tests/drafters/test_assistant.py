"""Gemma 4's assistant, against transformers' own."""

from dataclasses import replace

import pytest
import torch

from eagle.core.target import prefill_text
from tests import support
from tests.support import eagle, make_request, read_lines

TEXT, DRAFTED = [5, 9, 77, 3, 200, 41, 8, 1, 2, 3, 90], [17, 130]


def save_assistant(target, **changes):
    return support.random_assistant("assistant", target, **changes)


@pytest.mark.parametrize(
    ("variant", "kernels", "is_ordered"),
    [("gemma4", "auto", True), ("gemma4-moe", "auto", False), ("gemma4", "plain", False)],
)
@torch.inference_mode()
def test_three_levels_have_the_logits_of_transformers(tiny, variant, kernels, is_ordered):
    stock, assistant = (
        tiny(variant).stock,
        save_assistant(variant, use_ordered_embeddings=is_ordered),
    )
    models, ids = tiny(variant).with_kernels(kernels), torch.tensor([TEXT])
    drafter = support.make_method(models, "assistant", "chain").loaders[0].drafter
    decoder, drafting = models.decoder, drafter.start(1, 64)
    output = prefill_text(decoder, ids[0, :-1], wants_keys_and_values=True)
    committed = support.prompt_committed(TEXT, output.features)
    drafting.advance(replace(committed, keys_and_values=output.keys_and_values))
    read = stock(
        ids[:, :-1], output_hidden_states=True, return_shared_kv_states=True, use_cache=False
    )
    state, token = read.hidden_states[-1][:, -1:], ids[:, -1:]
    for following in [*DRAFTED, 0]:
        theirs = assistant(
            inputs_embeds=torch.cat([stock.get_input_embeddings()(token), state], -1),
            position_ids=torch.tensor([[10]]),
            shared_kv_states=read.shared_kv_states,
        )
        ours = drafting.guess().log_probabilities
        torch.testing.assert_close(ours, theirs.logits.log_softmax(-1), atol=2e-4, rtol=0)
        state, token = theirs.last_hidden_state, torch.tensor([[following]])
        drafting.descend(torch.tensor([[0]]), token)


def test_trees_keep_the_ids_in_a_batch_that_refills(tiny):
    save_assistant("gemma4")
    model, prompts = tiny("gemma4"), [TEXT, [4], [*TEXT, 6, 7], list(range(40))]
    requests = [make_request(prompt, 8 + 3 * n) for n, prompt in enumerate(prompts)]
    method = support.make_method(
        model.models, "assistant", {"levels": 2, "nodes": 200, "width": 60}
    )
    answers = method.new_engine(max_rows=2).generate(requests)
    alone = [method.new_engine().generate([request])[0] for request in requests]
    assert list(map(support.counts, answers)) == list(map(support.counts, alone))
    assert sum(each.accepted for answer in answers for each in answer.rounds) > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.tokens == support.stock_greedy(model.stock, prompt, len(answer.tokens))


def test_a_replay_gives_the_live_rounds(tiny, questions):
    save_assistant("gemma4")
    flags = ["--ea-model-path", "assistant", "--levels", 2, "--nodes", 100, "--width", 60]
    flags += ["--base-model-path", tiny("gemma4").folder]
    assert (
        eagle("eval", *flags, *questions, "--max-new-tokens", 9, "--answer-file", "live.jsonl") == 0
    )
    assert eagle("replay", "live.jsonl", *flags, "--answer-file", "again.jsonl") == 0
    live, again = (
        [line["choices"][0]["accept_lengths"] for line in read_lines(name)]
        for name in ("live.jsonl", "again.jsonl")
    )
    assert live == again
    assert max(map(max, live)) > 1


def test_an_assistant_of_another_target_is_refused(tiny, capsys):
    save_assistant("gemma4", backbone_hidden_size=48)
    flags = ["--base-model-path", tiny("gemma4").folder, "--ea-model-path", "assistant"]
    assert "a hidden size of 48" in support.refusal(capsys, "generate", "a", *flags)
