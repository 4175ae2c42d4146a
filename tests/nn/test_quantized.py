"""Quantized kernels against a definition in plain torch, and exact speculation on them."""

from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from eagle.backends.cpu.kernels.compiler import INTEGER_DOTS, LANES
from eagle.backends.cpu.kernels.quantized import QuantizedPanels
from eagle.core.tree_mask import TreeMask
from eagle.errors import EagleError
from eagle.evaluation import stats
from eagle.evaluation.analysis.equality import Comparison
from eagle.evaluation.replay.source import Source
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.linear import kernels_in
from tests import support
from tests.support import TOY, TOY_FLAGS, TOY_TARGET, eagle, make_request, read_lines, refusal

PRECISIONS = ["int8", "int4"]


def unpacked(product, bits):
    """The stored integers [outputs, groups, 32] and scales, read as integer_tile.py describes."""
    groups, wide = -(-product.inputs // 32), 2 * LANES
    size = wide * (2 + 4 * bits)
    stored = product.panels[: len(product.bias) // wide * groups * size].view(-1, groups, size)
    scales = stored[..., : 2 * wide].view(torch.bfloat16).unflatten(2, (LANES, 2)).mT.flatten(2)
    words = stored[..., 2 * wide :].unflatten(2, (-1, wide, 4)).int()
    if bits == 4:
        words = torch.cat([words & 15, words >> 4], -1)
    levels = words.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1) - 2 ** (bits - 1)
    return levels[: product.outputs], scales.mT.flatten(0, 1)[: product.outputs].float()


def in_groups(values):
    return F.pad(values, (0, -values.shape[1] % 32)).unflatten(1, (-1, 32))


@pytest.mark.parametrize("instructions", INTEGER_DOTS)
@pytest.mark.parametrize("bits", [8, 4])
@settings(max_examples=25)
@given(st.integers(1, 110), st.sampled_from([1, 31, 32, 70, 1100]), st.integers(1, 70))
def test_each_kernel_equals_its_definition(bits, instructions, tokens, inputs, outputs):
    weight, bias, values = (
        torch.randn(outputs, inputs),
        torch.randn(outputs),
        torch.randn(tokens, inputs),
    )
    weight[0], values[0] = weight[0].sign(), weight[0].sign()  # These fill the integers' range.
    product = QuantizedPanels(weight, bias, bits, instructions)
    levels, scales = unpacked(product, bits)
    peaks = in_groups(values).abs().amax(2, keepdim=True)
    rounded = (in_groups(values) * (torch.tensor(127.0) / peaks)).round() * peaks / 127
    wanted = F.linear(rounded.flatten(1), (levels * scales[..., None]).flatten(1), bias)
    torch.testing.assert_close(product(values), wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.09)])
def test_rounding_keeps_weights_of_any_size_and_zeros(bits, most):
    weight = torch.randn(40, 512) * torch.logspace(-20, 20, 40)[:, None]
    weight[:, :32] = 0
    levels, scales = unpacked(QuantizedPanels(weight, None, bits), bits)
    errors = ((levels * scales[..., None]).flatten(1) - weight).double().norm(dim=1)
    assert most / 2 < (errors / weight.double().norm(dim=1)).mean() < most
    assert not (levels * scales[..., None])[:, 0].any()


@pytest.fixture(scope="module")
def quantized(tiny):
    return cache(lambda name, bits: support.load_models(tiny(name).folder, quantize=bits))


@pytest.mark.parametrize("precision", ["none", *PRECISIONS])
@pytest.mark.parametrize("variant", ["llama-biased", "mistral", "qwen3"])
@settings(max_examples=8)
@given(st.integers(2, 70), st.integers(1, 30), st.integers(1, 2))
def test_a_tokens_logits_are_the_same_bits_in_any_tree_batch_or_prefill(
    quantized, variant, precision, length, nodes, threads
):
    decoder, text = quantized(variant, precision).decoder, torch.randint(258, (3, length))
    tokens, parents = (
        torch.randint(258, (3, nodes)),
        (torch.rand(3, nodes) * torch.arange(nodes)).long(),
    )
    mask, cache = TreeMask.of_tree(parents, nodes), decoder.new_cache(3)
    torch.set_num_threads(threads)
    support.prefill(decoder, text, [1, length, length // 2], cache)
    in_tree = support.verify(decoder, tokens, mask, cache).logits[1, -1]
    torch.set_num_threads(1)
    path = torch.cat([text[1], tokens[1, mask.visible[1, -1]]])[None]
    whole = support.prefill(decoder, path, [path.shape[1]], decoder.new_cache(1)).logits[0, 0]
    cache = decoder.new_cache(1)
    *_, stepped = (
        support.prefill(decoder, token, [1], cache).logits[0, 0] for token in path.split(1, 1)
    )
    assert torch.equal(in_tree, whole)
    assert torch.equal(in_tree, stepped)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("tree", [name for name in support.TREES if name != "plain"])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_speculation_gives_the_ids_of_quantized_plain_decoding(precision, tree, temperature):
    models = support.load_models(TOY / "target", quantize=precision)
    requests = [make_request([9, 88, 8], 40, 1), make_request(list(range(30)), 25, 2)]
    plain = support.toy_engine(models, temperature=temperature)
    answers = support.toy_engine(models, tree, temperature=temperature).generate(requests)
    assert [each.tokens for each in answers] == [plain.generate([r])[0].tokens for r in requests]
    assert any(each.accepted for answer in answers for each in answer.rounds)
    assert kernels_in(models.decoder.model) == sorted(
        {precision, "int8"}
    )  # The output layer is int8.


def test_a_compressed_copy_of_the_target_drafts_for_it(questions):
    flags = [*TOY_TARGET, *questions, "--drafter-path", TOY / "target", "--tree", "chain"]
    flags += ["--quantize-drafter", "int4", "--max-new-tokens", 20, "--paired"]
    assert eagle("eval", *flags, "--answer-file", "a.jsonl") == 0
    summary = stats("a.jsonl")
    assert summary["identical_questions"] == 3
    assert 0.3 < summary["n_alpha"][0] < 1
    assert summary["diagnosis"]["explanation"]


@pytest.mark.parametrize(("tree", "used"), [("auto", "int8"), ("chain", None)])
def test_only_the_automatic_tree_quantizes_a_drafter_by_itself(questions, tree, used):
    flags = [*TOY_FLAGS, *questions, "--tree", tree, "--max-new-tokens", 4]
    assert eagle("eval", *flags, "--answer-file", "a.jsonl") == 0
    assert read_lines("a.jsonl")[0]["run"]["options"]["quantize_drafter"] == used


def test_precisions_are_never_mixed(ours, questions, capsys):
    flags = ["eval", *TOY_TARGET, *questions, "--drafter", "none", "--max-new-tokens", 12]
    assert eagle(*flags, "--quantize", "int8", "--answer-file", "int8.jsonl") == 0
    message = refusal(capsys, "stats", "eagle.jsonl", "--base", "int8.jsonl")
    assert "needs a baseline of the same precision" in message
    lines = read_lines("plain.jsonl")[:1]
    del lines[0]["run"]["options"]["quantize"]  # as an earlier release wrote it
    support.write_lines("old.jsonl", lines)
    message = refusal(capsys, *flags, "--quantize", "int4", "--answer-file", "old.jsonl")
    assert "a different quantize" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantize", "int8", "--device-map", "auto", "--device", "auto"], "no --device-map"),
        (["--quantize", "int4", "--dtype", "bfloat16"], "int4 needs --dtype float32"),
        (
            ["--quantize-drafter", "int8", "--kernels", "plain"],
            "drafter int8 needs --dtype float32",
        ),
    ],
)
def test_what_cannot_be_quantized_is_refused(capsys, flags, cause):
    assert cause in refusal(capsys, "generate", "t1", *TOY_FLAGS, *flags)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"cache_dtype": "bfloat16"}, torch.bfloat16),
        ({"quantize": "int8"}, torch.bfloat16),
        ({"quantize": "int4", "cache_dtype": "float32"}, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_the_cache_has_its_type_and_speculation_stays_exact(options, dtype, backend):
    models = support.load_models(TOY / "target", backend=backend, **options)
    (tensor,) = models.decoder.new_cache(1).tensors
    assert tensor.dtype == dtype
    assert models.decoder.token_bytes == tensor.stride(0) // 32 * dtype.itemsize

    plain = support.run(support.toy_engine(models), range(90), 90)
    drafted = support.run(support.toy_engine(models, "dynamic"), range(90), 90)
    assert drafted.tokens == plain.tokens
    assert any(each.accepted for each in drafted.rounds)


def test_a_narrow_cache_needs_the_compiled_kernels(capsys):
    flags = ["generate", "t1", *TOY_FLAGS, "--cache-dtype", "bfloat16", "--kernels", "plain"]
    assert "--cache-dtype bfloat16 needs --dtype float32 and --kernels auto" in refusal(
        capsys, *flags
    )


@pytest.mark.parametrize(
    ("precision", "cache_dtype", "resumes"),
    [("int8", "auto", True), ("int8", "float32", True), ("none", "bfloat16", False)],
)
def test_a_run_from_before_the_narrow_cache_resumes(questions, precision, cache_dtype, resumes):
    flags = ["eval", *TOY_TARGET, *questions, "--drafter", "none", "--max-new-tokens", 6]
    flags += ["--quantize", precision, "--answer-file", "old.jsonl"]
    assert eagle(*flags, "--cache-dtype", "float32") == 0
    first, *later = read_lines("old.jsonl")
    del first["run"]["options"]["cache_dtype"]
    support.write_lines("old.jsonl", [first])

    assert eagle(*flags, "--cache-dtype", cache_dtype) == (0 if resumes else 2)
    assert len(read_lines("old.jsonl")) == 1 + resumes * len(later)


def as_an_earlier_release_wrote(path, new_path):
    lines = read_lines(path)
    for line in lines:
        del line["run"]["options"]["cache_dtype"]
    support.write_lines(new_path, lines)


def test_a_quantized_run_from_before_the_narrow_cache_counts_as_float32(questions, capsys):
    flags = ["eval", *TOY_FLAGS, *questions, "--tree", "chain", "--max-new-tokens", 12]
    flags += ["--quantize", "int8"]
    assert eagle(*flags, "--answer-file", "narrow.jsonl") == 0
    assert eagle(*flags, "--answer-file", "wide.jsonl", "--cache-dtype", "float32") == 0
    as_an_earlier_release_wrote("wide.jsonl", "old.jsonl")

    assert eagle("stats", "wide.jsonl", "--base", "old.jsonl") == 0
    for wide in ("old.jsonl", "wide.jsonl"):
        assert "with the same cache" in refusal(capsys, "stats", "narrow.jsonl", "--base", wide)

    assert Comparison(Path("old.jsonl"), Path("wide.jsonl"), {}).notes == []
    (note,) = Comparison(Path("old.jsonl"), Path("narrow.jsonl"), {}).notes
    assert note == "the runs differ in cache_dtype"
    assert Source(Path("old.jsonl")).target.cache_dtype == "float32"


def save_model_with_odd_heads():
    config = GPT2Config(n_embd=66, n_head=2, n_layer=2, vocab_size=258)
    GPT2LMHeadModel(config).save_pretrained("odd")
    AutoTokenizer.from_pretrained(TOY / "target").save_pretrained("odd")
    return "odd"


def test_heads_of_an_odd_size_keep_a_float32_cache():
    folder = save_model_with_odd_heads()
    (tensor,) = support.load_models(folder, quantize="int8").decoder.new_cache(1).tensors
    assert tensor.dtype == torch.float32
    with pytest.raises(EagleError, match="this head size is odd"):
        _ = support.load_models(folder, cache_dtype="bfloat16").decoder


def test_a_narrow_cache_that_changes_the_logits_is_refused(monkeypatch):
    forward = TunedDecoder.forward

    def faulty_forward(decoder, batch):
        output = forward(decoder, batch)
        is_narrow = batch.cache.tensors[0].dtype == torch.bfloat16
        return output._replace(logits=-output.logits) if is_narrow else output

    monkeypatch.setattr(TunedDecoder, "forward", faulty_forward)
    with pytest.raises(EagleError, match="cannot use --cache-dtype bfloat16, because its logits"):
        _ = support.load_models(TOY / "target", cache_dtype="bfloat16").decoder
