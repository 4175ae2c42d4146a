"""Open a model's folder as the kind of target that it holds.

Some kinds need transformers' modelling code, which takes over a second to import. So those
kinds are imported only when a model needs them.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from eagle.errors import EagleError, Unsupported, require
from eagle.models.fast_target import FastTarget
from eagle.models.files import TargetFiles
from eagle.models.hosted.target import HostedTarget, refuse_local_options
from eagle.models.outer import OuterTarget, is_outer
from eagle.models.stored import PromptOptions, StoredTarget
from eagle.options import HostOptions, TargetOptions, json_object

_log = logging.getLogger(__name__)


def open_target(
    options: TargetOptions,
    template: str | None = None,
    fallback_template: str | None = None,
    only: Callable[[str], bool] | None = None,
    files: TargetFiles | None = None,
    host: HostOptions | None = None,
) -> StoredTarget:
    """Open the model in `files`, or else the one that `options` name, which may be downloaded.

    `template` replaces the model's chat template. `fallback_template` is used if the model has
    none. Give `only` if the model's layers will run elsewhere. A tensor then needs to be on this
    machine only if `only(its name)` is true. If `host` names a server, that runs the layers.
    """
    name = options.base_model_path
    implementation = options.wanted_backend
    if host and host.server:
        require(files is None, "a model object runs in this process, so it takes no `server`")
        refuse_local_options(options)
        prompt_options = PromptOptions(template, fallback_template)
        return HostedTarget(_open_files(name, is_outer), prompt_options, host)
    if files is None:
        files = _open_files(name, only)
    processor_options = json_object(options.processor_kwargs, "processor_kwargs")
    prompt_options = PromptOptions(template, fallback_template, processor_options)

    target: StoredTarget
    if only:
        target = OuterTarget(files, prompt_options)
    elif files.config.get("is_encoder_decoder"):
        from eagle.models.seq2seq_target import Seq2SeqTarget

        require(
            implementation != "fast", f"{name} has an encoder, so it needs --backend transformers"
        )
        target = Seq2SeqTarget(files, prompt_options, options.task, options.language)
    else:
        target = _open_causal(files, prompt_options, implementation)

    require(
        target.reads_speech or not (options.task or options.language),
        f"--task and --language are for speech, and {name} reads text",
    )
    if processor_options:
        require(target.image_processor, f"--processor-kwargs is for images, and {name} reads none")
    return target


def _open_files(name: str, only: Callable[[str], bool] | None) -> TargetFiles:
    path = Path(name).expanduser()
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        from eagle.models.gguf_files import GgufFiles

        return GgufFiles(name)
    return TargetFiles(name, only)


def _open_causal(
    files: TargetFiles, prompt_options: PromptOptions, implementation: str
) -> StoredTarget:
    """Open a causal model. The implementation "auto" prefers this package's own layers."""
    if implementation == "transformers":
        return _open_with_transformers(files, prompt_options)
    try:
        return FastTarget(files, prompt_options)
    except Unsupported as unsupported:
        if implementation == "fast":
            raise EagleError(f"{unsupported}; or use --backend transformers") from None
        target = _open_with_transformers(files, prompt_options)
        _log.info("using --backend transformers (%s)", unsupported)
        return target


def _open_with_transformers(files: TargetFiles, prompt_options: PromptOptions) -> StoredTarget:
    from eagle.models.transformers_target import TransformersTarget

    return TransformersTarget(files, prompt_options)
