"""A draft model with another tokenizer than its target's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from eagle.drafters import Committed
from tests import support

WORDS = ["the", "cat", "then", "sat", "é", "12", "at"]


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Its tokens are parts of words, as SentencePiece's are. The target's are bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=30, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS * 3), "\n"], trainer)
    size = tokenizer.get_vocab_size()
    model = support.TinyModel(tmp_path_factory.mktemp("draft"), "gpt2", vocab_size=size)
    for file in model.folder.glob("tokenizer*"):
        file.unlink()
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")
    model.tokenizer.save_pretrained(model.folder)
    return model


@pytest.fixture(scope="module")
def method(tiny, draft):
    tree = {"drafter_path": str(draft.folder), "levels": 3, "nodes": 20, "width": 5}
    return support.make_method(tiny().models, None, tree)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=14), st.lists(st.integers(1, 9)))
@torch.inference_mode()
def test_it_guesses_from_its_own_tokens_however_the_text_arrives(draft, method, words, steps):
    drafter, text = method.speculation.drafters["model"], " " + " ".join(words)
    ids, drafting, start = (
        torch.tensor([support.byte_tokenizer().encode(text)]),
        drafter.start(1, 99),
        0,
    )
    for step in [*steps, 99]:
        if (end := min(start + step, ids.shape[1] - 1)) > start:
            part = {"tokens": ids[:, start:end], "next_tokens": ids[:, start + 1 : end + 1]}
            drafting.advance(Committed(counts=[end - start], **part, features=ids))
            guess, start = drafting.guess(), end
            drafting.descend(torch.tensor([[0, 0]]), ids[:, :2])
    own = drafter.draft_codec.start_tokens + draft.tokenizer.encode(text)
    wanted = draft.stock(torch.tensor([own])).logits[0, -1].softmax(-1)
    with_space = [n for token, n in draft.tokenizer.get_vocab().items() if token.startswith("▁")]
    found = guess.log_probabilities[0, 0, guess.tokens == ids[0, 0]].exp()
    assert float(found) == pytest.approx(float(wanted[with_space].sum()), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.0, 1.5])
def test_the_ids_are_plain_decodings_in_a_batch_that_refills(tiny, method, temperature):
    prompts = [support.byte_tokenizer().encode(text) for text in ("a", " ".join(WORDS * 3), "é 1")]
    bias = dict.fromkeys(support.byte_tokenizer().encode("the cat"), 5.0)
    requests = [
        method.request(prompt, max_new_tokens=9 + 5 * n, temperature=temperature, logit_bias=bias)
        for n, prompt in enumerate([*prompts, [256, 257]])
    ]
    answers = method.new_engine(max_rows=2).generate(requests)
    plain = support.make_method(tiny().models, None).new_engine().generate(requests)
    assert [each.tokens for each in answers] == [each.tokens for each in plain]
    assert sum(each.accepted for answer in answers for each in answer.rounds) > 5


@pytest.fixture(scope="module")
def chinese_target(tmp_path_factory):
    """One of its tokens may be a dozen of a byte-level draft model's."""
    words = ["1", "2", "青岛", "中华人民共和国", " ", "，"]  # noqa: RUF001
    vocabulary = {word: number for number, word in enumerate([*words, "\N{SNOWMAN}", "\n"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(vocabulary)), "isolated")
    tokenizer.decoder = decoders.Fuse()
    model = support.TinyModel(tmp_path_factory.mktemp("target"), "llama", vocab_size=8)
    for file in model.folder.glob("tokenizer*"):
        file.unlink()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model.folder)
    return support.load_models(model.folder)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
@pytest.mark.parametrize("tree", ["chain", "auto"])
def test_a_batch_of_digits_and_chinese_gets_plain_decodings_ids(tiny, chinese_target, family, tree):
    """The digits are one word, of which nothing is read yet, while the Chinese has much to read."""
    draft = {"drafter_path": str(tiny(family).folder), "tree": tree}
    method = support.make_method(chinese_target, None, draft, max_new_tokens=14, temperature=9.0)
    requests = [
        method.request([0, 1, 0], suppress_token_ids=range(2, 8)),
        method.request([3, 2], suppress_token_ids=[0, 1, 6, 7]),
        method.request([3], suppress_token_ids=[6, 7]),
    ]
    answers = method.new_engine(retries=()).generate(requests)
    plain = support.make_method(chinese_target, None).new_engine().generate(requests)
    assert [each.tokens for each in answers] == [each.tokens for each in plain]
