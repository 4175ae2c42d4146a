import torch
import torch.nn.functional as F

from tests import support


def test_eager_decoding_keeps_off_cudnn_and_leaves_the_callers_setting(monkeypatch):
    allowed, attend = set(), F.scaled_dot_product_attention
    engine = support.toy_engine(support.load_models(support.TOY / "target", kernels="plain"))

    def recording(*arguments):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    support.run(engine, [9, 88, 8], 3)
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
