import shutil

import pytest
from safetensors.torch import load_file, save_file

from eagle.models.outer import is_outer
from tests.support import TOY
from tests.train.stand_ins import Vllm


@pytest.fixture
def vllm(monkeypatch):
    """A server of the toy target. Its `flags` name a copy of that target without any layers."""
    monkeypatch.setattr("eagle.remote.client.FIRST_PAUSE", 0.001)
    shutil.copytree(TOY / "target", "outer/target", ignore=shutil.ignore_patterns("model*"))
    shards = map(load_file, (TOY / "target").glob("*.safetensors"))
    tensors = {name: each for shard in shards for name, each in shard.items() if is_outer(name)}
    save_file(tensors, "outer/target/model.safetensors")

    with Vllm(TOY / "target", "shared", [2, 4, 5, 8]) as server:
        server.pages["/v1/models"] = {"data": [{"id": "toy", "root": "/models/Target"}]}
        server.connection = ["--server", server.url, "--feature-dir", "shared"]
        server.flags = [*server.connection, "--base-model-path", "outer/target", "--device", "cpu"]
        yield server
