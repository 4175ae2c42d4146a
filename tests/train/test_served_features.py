"""--features server, against a stand-in for vLLM."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle.models.loaded import Models
from eagle.models.outer import is_outer
from eagle.nn.hub import no_tensor
from tests.support import TOY, conversation, eagle, read_lines, refusal, write_lines
from tests.train.stand_ins import Vllm

TAPS = [2, 4, 5, 8]
TRAIN = ["train", "--device", "cpu", "--data", "data.jsonl", "--head", "eagle3", "--max-steps", 6]
WHOLE = ["--base-model-path", TOY / "target"]


@pytest.fixture
def vllm(data, monkeypatch):
    monkeypatch.setattr("eagle.remote.client.FIRST_PAUSE", 0.001)
    with Vllm(TOY / "target", "shared", TAPS) as server:
        server.flags = [*TRAIN, "--features", "server", "--server", server.url + "/v1/"]
        server.flags += ["--feature-dir", "shared", "--output-dir", "head"]
        yield server


@pytest.fixture
def outer():
    """A copy of the target without its layers."""
    shutil.copytree(TOY / "target", "outer", ignore=shutil.ignore_patterns("model*"))
    shards = map(load_file, (TOY / "target").glob("*.safetensors"))
    tensors = {name: each for shard in shards for name, each in shard.items() if is_outer(name)}
    save_file(tensors, "outer/model.safetensors")
    return ["--base-model-path", "outer"]


def losses(folder):
    log = read_lines(f"{folder}/training/metrics.jsonl")
    return [line["loss"] for line in log] + [log[-1]["held_out"]["tau"]]


def locally():
    flags = ["--features", "online", "--eval-text", "stored", "--output-dir", "local"]
    assert eagle(*TRAIN, *WHOLE, *flags) == 0
    return pytest.approx(losses("local"), rel=1e-3)


def test_a_faulty_server_trains_the_same_head_without_the_targets_layers(
    vllm, outer, capsys, monkeypatch
):
    faults = {12: "drop", 20: "ids", 45: 503, 50: "short", 55: "nan"}
    vllm.fault = faults.get
    monkeypatch.setenv("EAGLE_API_KEY", "sk-secret")
    assert eagle(*vllm.flags, *outer) == 0
    printed = capsys.readouterr().err
    assert printed.count("trying again") >= len(faults)
    assert "only their number was checked" in printed
    assert losses("head") == locally()
    assert not list(vllm.folder.iterdir())
    assert len({body["cache_salt"] for body in vllm.bodies}) == len(vllm.bodies)
    assert vllm.keys == {"Bearer sk-secret"}
    assert "sk-secret" not in printed
    assert not any(b"sk-secret" in each.read_bytes() for each in Path().rglob("*.*"))


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("restart", "now runs another"),  # If this went unnoticed, it would spoil the head.
        pytest.param("drop", "cannot be reached", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_stays_broken_ends_the_run_saved_and_resumable(vllm, capsys, failure, cause):
    def fault(number):
        is_late = (
            len(read_lines(log)) >= 2
            if (log := Path("head/training/metrics.jsonl")).exists()
            else False
        )
        if is_late and failure == "restart" and vllm.taps == TAPS:
            vllm.taps = [0, 1, 3, 8]
            return "drop"
        return "drop" if is_late and failure == "drop" else None

    vllm.fault = fault
    printed = refusal(capsys, *vllm.flags, *WHOLE, "--server-retries", 2)
    assert cause in printed
    assert "the run is saved after step" in printed
    vllm.fault, vllm.taps = lambda number: None, TAPS
    assert eagle(*vllm.flags, *WHOLE) == 0
    assert "resuming after step" in capsys.readouterr().err
    assert losses("head") == locally()


@pytest.mark.parametrize(
    ("taps", "has_layers", "cause"),
    [
        ([2, 4, 6, 8], True, "the server's taps are [2, 4, 6, 8]; serve"),
        ([2, 4, 6, 8], False, "the server's taps are [2, 4, 6, 8]; serve"),
        ([2, 4, 8], True, "eagle_aux_hidden_state_layer_ids [2, 4, 5, 8]"),
        ([2, 4, 5, 0], False, "or its last tap is not 8"),
    ],
)
def test_other_taps_are_refused_before_step_1(vllm, outer, capsys, taps, has_layers, cause):
    vllm.taps = taps
    if not has_layers:
        config = {"speculative_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": taps}}}
        vllm.pages["/server_info?config_format=json"] = {"vllm_config": config}
    assert cause in refusal(capsys, *vllm.flags, *(WHOLE if has_layers else outer))
    assert not Path("head/training/checkpoint.pt").exists()


def test_another_model_of_the_same_shape_is_refused(vllm, outer, capsys):
    vllm.model.lm_head.weight.data = vllm.model.lm_head.weight.data.roll(1, 0)
    assert "it does not run outer" in refusal(capsys, *vllm.flags, *outer)


@pytest.mark.parametrize(
    "named", ["data.jsonl", "shared/../data.jsonl", "shared/link", "shared/mine"]
)
def test_a_file_that_the_server_did_not_write_is_never_removed(vllm, capsys, named):
    Path("shared/link").symlink_to(Path("data.jsonl").resolve())
    save_file({"weights": torch.zeros(1)}, "shared/mine")
    vllm.fault = lambda number: Path(named).absolute()
    printed = refusal(capsys, *vllm.flags, *WHOLE, "--server-retries", 0)
    assert ("does not hold hidden states" if "mine" in named else "which is outside") in printed
    assert Path(named).exists()


def test_mistakes_in_the_options_are_named(vllm, capsys):
    assert "go together" in refusal(
        capsys, *TRAIN, *WHOLE, "--features", "server", "--output-dir", "h"
    )
    assert "must be a URL" in refusal(capsys, *vllm.flags, *WHOLE, "--server", "file:///x")
    assert "--eval-text stored" in refusal(capsys, *vllm.flags, *WHOLE, "--eval-text", "decoded")
    assert "multiple of --tensor-parallel" in refusal(
        capsys, *TRAIN, *WHOLE, "--tensor-parallel", 2, "--output-dir", "h"
    )


@pytest.mark.parametrize(
    "variant", ["llama-tied", "gemma2", "cohere", "gpt2", "nemotron-h", "lfm2", "bloom", "gemma4"]
)
@torch.no_grad()
def test_the_outer_layers_are_the_whole_targets(tiny, variant):
    whole = tiny(variant).with_kernels("plain")
    outer = Models(whole.options, only=no_tensor)
    torch.testing.assert_close(outer.embeddings(), whole.embeddings())
    torch.testing.assert_close(outer.output_layer(), whole.output_layer())
    stock = tiny(variant).stock
    norm_calls = []

    def note_call(norm, inputs, output):
        norm_calls.append((inputs[0], output))

    with ExitStack() as hooks:
        for module in stock.modules():
            if type(module).__name__.endswith("Norm"):
                hooks.enter_context(module.register_forward_hook(note_call))
        stock(torch.tensor([[5, 9, 77]]))
    before_last_norm, after_last_norm = norm_calls[-1]
    torch.testing.assert_close(outer.target.last_norm(before_last_norm), after_last_norm)
    assert outer.identity == whole.identity


def test_a_head_for_gemma_4_trains_on_a_servers_features(tiny):
    """Its embeddings for each layer have a norm too, which the model defines after its last."""
    folder = tiny("gemma4").folder
    write_lines("data.jsonl", [conversation("Why?", f"Because of {n}.") for n in range(4)])
    flags = [*TRAIN[:-1], 1, "--base-model-path", folder, "--taps", 1, 2, 3, "--output-dir", "head"]
    with Vllm(folder, "shared", [1, 2, 3, 4]) as server:
        served = ["--features", "server", "--server", server.url, "--feature-dir", "shared"]
        assert eagle(*flags, *served) == 0
