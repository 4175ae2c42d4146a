"""Training's products through oneDNN, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from eagle.backends.cpu import training_products
from eagle.backends.cpu.training_products import OneDnnProducts

SIZES = st.integers(1, 40)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@given(SIZES, SIZES, SIZES, st.booleans(), st.integers(1, 2))
def test_a_layer_and_its_gradients_are_torchs(tokens, inputs, outputs, has_bias, stride):
    values = torch.randn(tokens, stride * inputs, requires_grad=True)
    weight = torch.randn(outputs, stride * inputs, requires_grad=True)
    bias = torch.randn(outputs) if has_bias else None

    def forward_and_backward():
        result = F.linear(values[:, ::stride], weight[:, ::stride], bias)
        return result, *torch.autograd.grad(result.sin().sum(), [values, weight])

    wanted, products, linear = forward_and_backward(), [], training_products._linear
    with pytest.MonkeyPatch.context() as patch, OneDnnProducts():
        patch.setattr(training_products, "_MIN_MULTIPLICATIONS", 0)
        patch.setattr(
            training_products, "_linear", lambda *a, **k: products.append(1) or linear(*a, **k)
        )
        torch.testing.assert_close(forward_and_backward(), wanted, atol=2e-4, rtol=1e-4)
    assert len(products) == 3
