"""The checks of the data, the head's config and the disk. They need no weights."""

import shutil
from collections.abc import Iterator
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from eagle.models.target import Target
from eagle.train.checks.findings import Finding
from eagle.train.data.corpus import Sample
from eagle.train.data.features import CachedFeatures
from eagle.train.setup import Setup
from eagle.utils.terminal import printable

_MAX_SHOWN_TOKENS = 120
# A run does not start if the default --max-length cuts off more than this share of the answers'
# tokens.
_MAX_CUT_SHARE = 0.5
# The check warns if the draft vocabulary holds less than this share of the answers' tokens.
_MIN_VOCABULARY_COVERAGE = 0.9

# At its fullest, the disk holds two checkpoints (the old and the new) and three heads (the latest,
# the best, and the copy in the output folder). A checkpoint has three numbers for each parameter:
# the weight, and the optimizer's two moments. Every number is counted as a float32.
_DISK_BYTES_PER_PARAMETER = 4 * (2 * 3 + 3)


class _DiskNeed(NamedTuple):
    """The space that one kind of file will take."""

    folder: Path
    size: int  # The size is in bytes.
    purpose: str
    option: str  # The user can move these files with this option.


def check_plan(setup: Setup, *, resumes: bool = False) -> Iterator[Finding]:
    """Run the checks that do not need the target's weights. `resumes` is set for a resumed run."""
    yield _check_counts(setup)
    yield _check_length(setup, user_accepts_cuts=resumes or setup.options.length_is_given)
    yield Finding("mask", "ok", _show_first_conversation(setup))
    yield from _check_template(setup)
    yield from _check_images(setup)
    yield _check_vocabulary(setup)
    yield from _check_rope(setup)
    yield from _check_disk(setup)


def _check_counts(setup: Setup) -> Finding:
    counts = setup.token_counts
    num_skipped = len(setup.data.skipped.rows)
    detail = (
        f"{setup.training.num_conversations} conversations to train on, "
        f"{setup.held_out.num_conversations} held out, {num_skipped} skipped; "
        f"{counts.answer_tokens} of {counts.total_tokens} tokens are answers"
    )
    return Finding("data", "warn" if num_skipped else "ok", detail)


def _check_length(setup: Setup, *, user_accepts_cuts: bool) -> Finding:
    """Report what share of the answers' tokens is cut off by the limit on a sample's length."""
    max_length = setup.data.max_length
    if max_length < setup.settings.max_length:
        limit = f"the target's context of {max_length}"
        fix = "use shorter conversations"
    else:
        limit = f"--max-length {max_length}"
        fix = "raise --max-length"

    cut_share = setup.data.cut_share
    if cut_share == 0:
        return Finding("length", "ok", f"{limit} cuts no answer")
    detail = f"{limit} cuts {cut_share:.1%} of the answers' tokens"
    if cut_share <= _MAX_CUT_SHARE or user_accepts_cuts:
        return Finding("length", "warn", detail)
    advice = f"{fix}, or give --max-length {max_length} to accept that"
    return Finding("length", "FAIL", f"{detail}; {advice}")


def _check_images(setup: Setup) -> Iterator[Finding]:
    """Warn if the target will see the data's images in another way than when it answered them."""
    present = setup.target.image_options.get("processor_kwargs")
    for distilled in sorted(setup.data.distilled_processor_kwargs - {present}):
        detail = (
            f"the data was distilled with --processor-kwargs '{distilled}', but this run has "
            f"'{present}', so the target sees other pixels and every image is encoded again"
        )
        yield Finding("images", "warn", detail)


def _show_first_conversation(setup: Setup) -> Text:
    """Return the text of each sequence of the first conversation, with its loss mask marked."""
    location = setup.corpus[0].location
    samples = takewhile(lambda sample: sample.location == location, setup.corpus)
    sequences = [_with_answers_marked(sample.without_images(), setup.target) for sample in samples]
    return Text("trained on what is in [[ ]]: ") + Text(" | then: ").join(sequences)


def _with_answers_marked(sample: Sample, target: Target) -> Text:
    text = Text()
    start = 0
    for is_answer, mask_values in groupby(sample.answered.tolist()):
        end = start + len(list(mask_values))
        words = _abbreviated_text(sample.tokens[start:end].tolist(), target)
        if is_answer:
            text.append(f"[[{words}]]", "green")
        else:
            text.append(words, "dim")
        start = end
    return text


def _abbreviated_text(tokens: list[int], target: Target) -> str:
    """Return the text of `tokens` on one line. A long text is shown without its middle."""
    if len(tokens) > _MAX_SHOWN_TOKENS:
        half = _MAX_SHOWN_TOKENS // 2
        beginning = _abbreviated_text(tokens[:half], target)
        ending = _abbreviated_text(tokens[-half:], target)
        return f"{beginning}...{ending}"
    text = target.chat.decode(tokens, keep_special=True) if target.has_tokenizer else str(tokens)
    return printable(text).replace("\n", "\\n")


def _check_template(setup: Setup) -> Iterator[Finding]:
    """Report the audit of the loss masks, and what the chat template left out of the data."""
    data = setup.data
    if data.num_audited == 0:  # Token ids and feature files, for example, use no template.
        return

    if data.mask_faults:
        detail = (
            f"{len(data.mask_faults)} of {data.num_audited} conversations are not trained as they "
            f"are decoded; the first is {data.mask_faults[0]}"
        )
        yield Finding("template", "FAIL", printable(detail))
    else:
        detail = "each answer is trained once, after the tokens that prompt it in decoding"
        yield Finding("template", "ok", f"in {data.num_audited} conversations, {detail}")

    for omission, count in data.masker.omissions.items():
        yield Finding("template", "warn", f"{count} {omission}")


def _check_vocabulary(setup: Setup) -> Finding:
    # The vocabulary was chosen from the training data, so held-out text gives a fairer figure.
    corpus = setup.held_out if setup.held_out else setup.training
    coverage = setup.vocabulary.coverage(corpus)
    detail = f"{len(setup.vocabulary.ids)} draft tokens cover {coverage:.1%} of the answers"
    if coverage < _MIN_VOCABULARY_COVERAGE:
        return Finding("vocabulary", "warn", f"{detail}; raise --draft-vocab-size")
    return Finding("vocabulary", "ok", detail)


def _check_rope(setup: Setup) -> Iterator[Finding]:
    head_rope = setup.config.rope_parameters
    if not head_rope:
        return
    target_rope = setup.target.rope_parameters
    if head_rope == target_rope:
        yield Finding("rope", "ok", str(head_rope))
    else:
        detail = f"{head_rope}, but the target's is {target_rope}"
        yield Finding("rope", "warn", f"{detail}; that is right only if the head was trained so")


def _check_disk(setup: Setup) -> Iterator[Finding]:
    """Compare the space that the run will take with what is free. Two folders may share a disk."""
    # This maps a disk's id to the bytes that have been claimed on that disk so far.
    claimed_bytes: dict[int, int] = {}
    for need in _disk_needs(setup):
        folder = _nearest_existing_folder(need.folder)
        disk = folder.stat().st_dev
        free = shutil.disk_usage(folder).free - claimed_bytes.get(disk, 0)
        claimed_bytes[disk] = claimed_bytes.get(disk, 0) + need.size

        detail = f"{need.purpose} need {need.size / 1e9:,.2f} GB, and {free / 1e9:.1f} GB is free"
        if need.size < free:
            yield Finding("disk", "ok", detail)
        else:
            yield Finding("disk", "FAIL", f"{detail} in {folder}; choose another {need.option}")


def _disk_needs(setup: Setup) -> Iterator[_DiskNeed]:
    empty_head = setup.kind.empty(setup.config)
    num_parameters = sum(parameter.numel() for parameter in empty_head.parameters())
    yield _DiskNeed(
        folder=setup.work_dir,
        size=num_parameters * _DISK_BYTES_PER_PARAMETER,
        purpose="checkpoints",
        option="--output-dir",
    )
    if isinstance(setup.features, CachedFeatures):
        yield _DiskNeed(
            folder=setup.features.shards.folder,
            size=setup.features.missing_bytes,
            purpose="features",
            option="--feature-dir, or --features online",
        )


def _nearest_existing_folder(folder: Path) -> Path:
    folder = folder.absolute()
    while not folder.exists():
        folder = folder.parent
    return folder
