"""Which back end the options choose. Choosing one for a GPU does not touch the GPU."""

import pytest
import torch

from eagle.backends import choice
from eagle.backends.cpu.backend import CpuBackend
from eagle.backends.cuda.backend import CudaBackend
from eagle.backends.devices import device_of_rank
from eagle.backends.reference.backend import ReferenceBackend
from eagle.models.placement import Placement
from eagle.options import TargetOptions

CPU = torch.device("cpu")
GPU = torch.device("cuda")
EVERY_PATH = {"graphs", "flash", "triton", "triton_attention", "flex"}


@pytest.fixture(autouse=True)
def _with_every_package(monkeypatch):
    monkeypatch.setattr(choice, "find_spec", lambda name: object())
    monkeypatch.setattr(choice, "has_flash", lambda: True)


@pytest.mark.parametrize(
    ("device", "kernels", "expected"),
    [
        (CPU, "auto", CpuBackend),
        (GPU, "auto", CudaBackend),
        (CPU, "plain", ReferenceBackend),
        (GPU, "plain", ReferenceBackend),
    ],
)
def test_the_device_and_the_kernels_flag_choose_the_back_end(device, kernels, expected):
    options = TargetOptions(kernels=kernels)
    backend = choice.choose_backend(options, device, torch.float32, is_tuned=True)
    assert type(backend) is expected
    assert backend.hardware.device == device


@pytest.mark.parametrize(
    ("flags", "dtype", "is_tuned", "expected"),
    [
        ({}, torch.bfloat16, True, EVERY_PATH),
        ({}, torch.float32, True, EVERY_PATH - {"flash"}),
        ({}, torch.float64, True, {"graphs", "flex"}),
        ({}, torch.bfloat16, False, {"flex"}),
        ({"graphs": False}, torch.bfloat16, True, EVERY_PATH - {"graphs"}),
        ({"attention": "torch"}, torch.bfloat16, True, {"graphs", "triton"}),
        ({"device_map": "auto"}, torch.bfloat16, True, {"flex"}),
    ],
)
def test_a_gpu_gets_the_fast_paths_that_suit_its_model(flags, dtype, is_tuned, expected):
    backend = choice.choose_backend(TargetOptions(**flags), GPU, dtype, is_tuned=is_tuned)
    assert {path for path in EVERY_PATH if getattr(backend, path)} == expected


def test_a_drafter_on_another_kind_of_device_gets_that_devices_back_end():
    placement = Placement.on(GPU, torch.float32)
    assert placement.for_drafter(torch.device("cuda:1")).backend is placement.backend
    assert type(placement.for_drafter(CPU).backend) is CpuBackend


@pytest.mark.parametrize(
    ("asked", "expected"), [("cuda", "cuda:3"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_a_rank_gets_its_own_gpu_unless_a_device_is_named(asked, expected):
    assert device_of_rank(asked, 3) == expected
