"""Exported heads in real outside engines. These tests are opt-in (docs/how-to/interchange.md)."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

import eagle
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET
from eagle.utils.ports import free_port

NEW_TOKENS, LEVELS = 64, 3


def from_environment(name):
    if not os.environ.get(name):
        pytest.skip(f"{name} is not set")
    return Path(os.environ[name])


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    return LlamaCheckout(from_environment("EAGLE_LLAMA_CPP"), tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="session")
def vllm_python():
    return from_environment("EAGLE_VLLM_PYTHON")


@pytest.fixture(scope="session")
def model():
    return eagle.load(device="cpu")


@pytest.fixture(scope="session")
def prompts(model):
    return [model.encode(each.turns[0]) for each in read_questions(QuestionOptions())]


@pytest.fixture(scope="session")
def trained(model, tmp_path_factory):
    """trained(name, **options) is a head that was trained once. EAGLE_HEADS keeps such heads."""
    folder = Path(os.environ.get("EAGLE_HEADS") or tmp_path_factory.mktemp("heads"))

    def train(name, **options):
        if not (folder / name / "config.json").exists():
            kept = {"feature_dir": folder / "features", "taps": (2, 15, 27)}
            data = model.distill(
                output=folder / "data.jsonl", count=192, max_new_tokens=128, **kept
            )
            settings = {"epochs": 3, "eval_prompts": 0, "unroll": 2, "loss_vocab_size": 2048}
            model.train(data=data, output_dir=folder / name, **kept, **settings | options)
        return folder / name

    return train


def is_up(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def vllm(vllm_python):
    """The address of a server of the 135M, which writes its states to the folder `shared`."""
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
