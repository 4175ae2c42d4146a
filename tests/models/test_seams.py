"""How a transformers model is switched to our mixers, and what happens if a seam is missing."""

import functools

import pytest
import torch

from eagle.core.target import prefill_text
from eagle.errors import Unsupported
from eagle.models.hf.probe import probed_decoder, tuned_decoder
from tests import support

TOKENS = torch.arange(3, 12)


@pytest.fixture
def hybrid(tmp_path):
    return support.TinyModel(tmp_path, "qwen3.5").stock


def recurrent_layer(model):
    return model.model.layers[0].linear_attn


def test_a_decorator_on_a_recurrent_layers_forward_still_runs(hybrid, monkeypatch):
    layer_class = type(recurrent_layer(hybrid))
    forward = layer_class.forward

    @functools.wraps(forward)
    def halved(*arguments, **options):
        return 0.5 * forward(*arguments, **options)

    monkeypatch.setattr(layer_class, "forward", halved)
    assert list(probed_decoder(hybrid, 128, "hybrid").step_downs) == []


@torch.inference_mode()
def test_the_model_is_unchanged_after_a_pass_and_after_an_error(hybrid, monkeypatch):
    expected = hybrid(TOKENS[None]).logits
    decoder = tuned_decoder(hybrid, 128)
    prefill_text(decoder, TOKENS)
    assert torch.equal(hybrid(TOKENS[None]).logits, expected)

    with pytest.raises(IndexError):
        prefill_text(decoder, TOKENS + decoder.vocab_size)
    assert torch.equal(hybrid(TOKENS[None]).logits, expected)


def test_missing_kernel_slots_are_named(hybrid):
    del recurrent_layer(hybrid)._kernel_funcs
    with pytest.raises(Unsupported, match=r"GatedDeltaNet\._kernel_funcs is missing"):
        tuned_decoder(hybrid, 128)


def test_a_missing_kernel_is_named(hybrid):
    del recurrent_layer(hybrid)._kernel_funcs["causal_conv1d_forward"]
    with pytest.raises(Unsupported, match="no kernel named causal_conv1d_forward"):
        tuned_decoder(hybrid, 128)


def test_a_missing_attention_field_is_named(hybrid):
    del hybrid.config._attn_implementation_internal
    with pytest.raises(Unsupported, match=r"\._attn_implementation_internal is missing"):
        tuned_decoder(hybrid, 128)
