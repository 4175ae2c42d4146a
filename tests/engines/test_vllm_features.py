"""Training on the features of a real vLLM, which EAGLE_VLLM_PYTHON must be able to import."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from eagle.core.tensors import relative_errors
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET
from eagle.train import train
from eagle.train.options import TrainOptions
from eagle.train.setup import Setup
from eagle.utils.option_files import make_options
from eagle.utils.ports import free_port
from tests.support import read_lines


def is_up(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def vllm(vllm_python):
    taps = {"eagle_aux_hidden_state_layer_ids": [2, 15, 27, 30]}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    connector = {"kv_connector": "CpuConnector", "kv_connector_module_path": "cpu_connector"}
    connector |= {"kv_role": "kv_producer"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(Path("shared").resolve())}
    command = [
        vllm_python,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        locate(DEFAULT_TARGET),
    ]
    command += ["--host", "127.0.0.1", "--port", port := free_port(), "--dtype", "float32"]
    command += ["--max-model-len", 1024, "--enforce-eager", "--no-enable-chunked-prefill"]
    command += [
        "--speculative-config",
        json.dumps(method | {"draft_model_config": {"hf_config": taps}}),
    ]
    command += ["--kv-transfer-config", json.dumps(connector)]
    own = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    own |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    own |= {"PYTHONPATH": str(Path(__file__).parent), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(list(map(str, command)), env=os.environ | own) as server:
        try:
            while not is_up(port):
                assert server.poll() is None
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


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
