"""Open a model's folder as the kind of target that it holds."""

import logging
from collections.abc import Callable

from eagle.errors import EagleError, Unsupported, require
from eagle.models.fast_target import FastTarget
from eagle.models.files import TargetFiles
from eagle.models.hf.seq2seq.target import Seq2SeqTarget
from eagle.models.outer import OuterTarget
from eagle.models.stored import StoredTarget, Templates
from eagle.models.transformers_target import TransformersTarget
from eagle.options import Backend, TargetOptions


def open_target(
    options: TargetOptions,
    template: str | None = None,
    fallback_template: str | None = None,
    only: Callable[[str], bool] | None = None,
) -> StoredTarget:
    """With `only`, the layers do not run here, and it says which tensors must be at hand."""
    name, backend = options.base_model_path, options.wanted_backend
    files, templates = TargetFiles(name, only), Templates(template, fallback_template)
    target: StoredTarget
    if only:
        target = OuterTarget(files, templates)
    elif files.config.get("is_encoder_decoder"):
        require(backend != "fast", f"{name} has an encoder, so it needs --backend transformers")
        target = Seq2SeqTarget(files, templates, options.task, options.language)
    else:
        target = _causal(files, templates, backend)
    require(
        target.reads_speech or not (options.task or options.language),
        f"--task and --language are for speech, and {name} reads text",
    )
    return target


def _causal(files: TargetFiles, templates: Templates, backend: Backend) -> StoredTarget:
    if backend == "transformers":
        return TransformersTarget(files, templates)
    try:
        return FastTarget(files, templates)
    except Unsupported as unsupported:
        if backend == "fast":
            raise EagleError(f"{unsupported}; or use --backend transformers") from None
        target = TransformersTarget(files, templates)
        logging.getLogger(__name__).info("using --backend transformers (%s)", unsupported)
        return target
