"""Open a model's folder as the kind of target that it holds."""

from eagle.errors import require
from eagle.options import TargetOptions
from eagle.targets.files import TargetFiles
from eagle.targets.seq2seq.target import Seq2SeqTarget
from eagle.targets.target import Target


def open_target(
    options: TargetOptions, template: str | None = None, fallback_template: str | None = None
) -> Target:
    name, backend = options.base_model_path, options.wanted_backend
    files = TargetFiles(name)
    target: Target
    if files.config.get("is_encoder_decoder"):
        target = Seq2SeqTarget(files, template, backend, options.task, options.language)
    else:
        target = Target(files, template, fallback_template, backend)
    require(
        target.hears or not (options.task or options.language),
        f"--task and --language are for speech, and {name} reads text",
    )
    return target
