"""Count a GPU's kernel launches and graphs without a GPU (docs/how-to/gpu.md). It needs Triton.

python benchmarks/launches.py

To count another checkout's launches, run that checkout's own copy of this script.
"""

import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from eagle.backends.cuda.backend import CudaBackend
from eagle.builder.method import Method
from eagle.engine.graphs import Graphs
from eagle.engine.proposer import Proposer
from eagle.gpu_check.tiny_models import write_target
from eagle.heads.kind import HeadKind
from eagle.heads.saving import save_head
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, TargetOptions

VOCAB = 32000
_WITHOUT_A_KERNEL = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")
_ONE_KERNEL = ("rms_norm", "linear")  # A CPU takes these apart, and a GPU does not.


class Launches(TorchDispatchMode):
    """Each of torch's operators counts once, though some, such as a sort, launch several."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name not in _ONE_KERNEL:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        self.counts[name] += not (func.is_view or name in _WITHOUT_A_KERNEL)
        return func(*args, **kwargs)


def method_for(folder: Path, *, triton: bool, **draft: Any) -> Method:
    models = Models(TargetOptions(str(folder / "target"), None, "cpu", "float16", kernels="plain"))
    backend = CudaBackend(models.hardware, triton=triton, triton_attention=triton)
    models.placement = replace(models.placement, backend=backend)
    if not (folder / "head").exists():
        kind = HeadKind.named("eagle3")
        fields = kind.cls.new_fields(models.target.shape, draft_vocab_size=VOCAB)
        head = kind.cls(kind.cls.parse_config(fields, "the head"))
        save_head(
            folder / "head", kind, head, fields, provenance={}, vocabulary=torch.arange(VOCAB)
        )
    return Method(
        models, DraftOptions(ea_model_path=str(folder / "head"), **draft), SamplingOptions()
    )


def count_drafting(folder: Path) -> None:
    method, launches = method_for(folder, triton=True, tree="dynamic"), Launches()
    stream = method.new_engine().stream([method.request([1, 2, 3], max_new_tokens=64)])
    next(stream)
    grow, launch = Proposer._grow, GridExecutor.__call__

    def counted_launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        launches.counts[f"Triton's {kernel.fn.__name__}"] += 1
        with _disable_current_modes():
            launch(kernel, *arguments, **options)

    def counted_grow(*arguments: Any) -> Any:
        with launches, patch.object(GridExecutor, "__call__", counted_launch):
            return grow(*arguments)

    with patch.object(Proposer, "_grow", counted_grow):
        next(stream)
    print(f"upstream's tree takes {launches.counts.total()} launches: {dict(+launches.counts)}")


def count_graphs(folder: Path) -> None:
    method, graphs = method_for(folder, triton=False, tree="chain", levels=2), list[Any]()

    def capture(function: Any) -> Any:
        graphs.append(function)
        return function

    engine = method.new_engine(graphs=Graphs(capture))
    for number in range(100):
        sampling: dict[str, Any] = {"temperature": 0.5 + number / 100, "max_new_tokens": 6}
        engine.generate([method.request([1, 2, 3], **sampling)])
        if number in (0, 99):
            print(f"after temperature {number + 1}, there are {len(graphs)} graphs")


def main() -> None:
    def with_any_mask(access: Any, place: int) -> Any:
        """Another checkout's attention may use masks of other types, as a GPU allows."""

        def converted(*arguments: Any) -> Any:
            arguments[place].data = arguments[place].data.astype(bool)
            return access(*arguments)

        return converted

    InterpreterBuilder.create_masked_load = with_any_mask(InterpreterBuilder.create_masked_load, 2)
    InterpreterBuilder.create_masked_store = with_any_mask(
        InterpreterBuilder.create_masked_store, 3
    )
    with tempfile.TemporaryDirectory() as name:
        write_target(Path(name) / "target", VOCAB + 128)
        count_drafting(Path(name))
        count_graphs(Path(name))


if __name__ == "__main__":
    main()
