"""Training on the features of a real vLLM, which EAGLE_VLLM_PYTHON must be able to import."""

from pathlib import Path

from eagle.core.tensors import relative_errors
from eagle.train import train
from eagle.train.options import TrainOptions
from eagle.train.setup import Setup
from eagle.utils.option_files import make_options
from tests.support import read_lines


def test_vllms_features_equal_ours_and_train_a_head(vllm, model):
    data = model.distill(output="data.jsonl", count=24, max_new_tokens=32, max_prompt_tokens=24)
    options = {"data": data, "head": "eagle3", "device": "cpu", "draft_vocab_size": 2048}
    served = options | {"features": "server", "server": vllm, "feature_dir": "shared"}
    theirs, ours = (
        Setup(make_options(TrainOptions, each, "test"))
        for each in (served, options | {"features": "online"})
    )
    sample = ours.training[0]
    errors = relative_errors(theirs.features.probe(sample).features, ours.features.read(sample), 4)
    print("relative errors of the taps and the last state:", errors.tolist())
    assert errors.max() < 1e-4
    train(**served, output_dir="head", epochs=3)
    log = read_lines("head/training/metrics.jsonl")
    print("loss:", log[0]["loss"], log[-1]["loss"])
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]
    assert not list(Path("shared").iterdir())
