"""Find the faults that waste a run without an error, in `eagle check` and before training."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import Literal

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

from eagle.core.drafter import Committed, Guess
from eagle.drafters.head import load_head, open_head
from eagle.errors import require
from eagle.heads.base import Head, of_level
from eagle.options import PAPER_CHAIN
from eagle.train.data.corpus import Sample
from eagle.train.data.features import SAME, CachedFeatures, relative_errors
from eagle.train.input_scaling import without_scaling
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher
from eagle.utils.terminal import printable

_SHOWN_TOKENS = 120
_PROBE_TOKENS = 48
_MOST_CUT = 0.5  # A run that would lose a larger share of its answers does not start.
_MIN_COVERAGE = 0.9
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warn", "FAIL"]
    detail: str | Text


def report(findings: Iterable[Finding]) -> None:
    """Print each finding on standard error as it comes. At the end, raise if any has failed."""
    console, failed = Console(stderr=True, highlight=False, soft_wrap=True), []
    for each in findings:
        status = (f"{each.status:5}", _COLOURS[each.status])
        console.print(Text.assemble(status, f"{each.name:11}", each.detail))
        failed += [f"{each.name}: {each.detail}"] if each.status == "FAIL" else []
    require(not failed, "a check failed; " + "; ".join(failed))


def check_plan(setup: Setup, *, resumes: bool = False) -> Iterator[Finding]:
    """Run the checks that do not need the target's weights."""
    answers, total = setup.counts.answers, setup.counts.total
    skipped = len(setup.data.skipped.rows)
    yield Finding(
        "data",
        "warn" if skipped else "ok",
        f"{setup.training.conversations} conversations to train on, "
        f"{setup.held_out.conversations} held out, {skipped} skipped; "
        f"{answers} of {total} tokens are answers",
    )
    yield _check_length(setup, is_settled=resumes or setup.options.length_is_given)
    yield Finding("mask", "ok", _first_conversation(setup))
    yield from _check_template(setup)
    # The vocabulary was chosen from the training data, so held-out text gives a fairer figure.
    coverage = setup.vocabulary.coverage(setup.held_out or setup.training)
    low = coverage < _MIN_COVERAGE
    yield Finding(
        "vocabulary",
        "warn" if low else "ok",
        f"{len(setup.vocabulary.ids)} draft tokens cover {coverage:.1%} of the answers"
        + ("; raise --draft-vocab-size" if low else ""),
    )
    if ours := setup.config.rope_parameters:
        theirs = setup.target.rope_parameters
        differs = f", but the target's is {theirs}; that is right only if the head was trained so"
        same = ours == theirs
        yield Finding("rope", "ok" if same else "warn", f"{ours}{'' if same else differs}")
    yield from _check_disk(setup)


def check_numbers(setup: Setup, head: Head) -> Iterator[Finding]:
    """Run the target and the head on the start of one conversation."""
    sample = setup.training[0]
    probe = start_of(sample)
    features = setup.features.read(sample)[: len(probe.tokens)]
    largest = float(features.abs().max())  # The reader has already refused infinite values.
    yield Finding("features", "ok", f"finite, and up to {largest:.3g}, in {sample.where}")
    cached = isinstance(setup.features, CachedFeatures) and sample in setup.features.shards
    if (sample.file or cached) and setup.options.source.features != "server":
        yield from _compare_features(setup, features, setup.online.read(probe), "the target's")
    if setup.target.backend != "fast" and setup.options.runs_target:
        yield _check_teacher(setup, probe)
    yield _check_agreement(setup, head, probe, features)


@torch.no_grad()
def check_against_transformers(setup: Setup) -> Iterator[Finding]:
    """This loads the target a second time, so only `eagle check` runs it."""
    # The features may already come from transformers, or be meant to differ from its own.
    if setup.target.backend != "fast" or setup.models.placement.precision != "none":
        return
    probe, placement = start_of(setup.training[0]), setup.models.placement
    stock = setup.target.load_hf_model(placement.device, placement.dtype)
    states = stock(probe.tokens[None].to(placement.device), output_hidden_states=True).hidden_states
    theirs = torch.cat([states[layer][0].float() for layer in (*setup.taps, -1)], -1)
    yield from _compare_features(setup, setup.online.read(probe), theirs, "transformers'")


def _check_length(setup: Setup, *, is_settled: bool) -> Finding:
    length, share = setup.data.length, setup.data.cut_share
    is_the_targets = length < setup.settings.max_length
    limit = f"the target's context of {length}" if is_the_targets else f"--max-length {length}"
    if not share:
        return Finding("length", "ok", f"{limit} cuts no answer")
    detail = f"{limit} cuts {share:.1%} of the answers' tokens"
    if share <= _MOST_CUT or is_settled:
        return Finding("length", "warn", detail)
    fix = "use shorter conversations" if is_the_targets else "raise --max-length"
    return Finding(
        "length", "FAIL", f"{detail}; {fix}, or give --max-length {length} to accept that"
    )


def start_of(sample: Sample, tokens: int = _PROBE_TOKENS) -> Sample:
    return replace(sample, tokens=sample.tokens[:tokens])


def _first_conversation(setup: Setup) -> Text:
    first = setup.corpus[0]
    samples = takewhile(lambda sample: sample.where == first.where, setup.corpus)
    sequences = Text(" | then: ").join(_coloured(setup, sample) for sample in samples)
    return Text("trained on what is in [[ ]]: ") + sequences


def _coloured(setup: Setup, sample: Sample) -> Text:
    """Long runs of tokens are shown without their middle."""

    def decoded(ids: list[int]) -> str:
        if len(ids) > _SHOWN_TOKENS:
            return f"{decoded(ids[: _SHOWN_TOKENS // 2])}...{decoded(ids[-_SHOWN_TOKENS // 2 :])}"
        target = setup.target
        words = target.chat.decode(ids, keep_special=True) if target.has_tokenizer else f"{ids}"
        return printable(words).replace("\n", "\\n")

    text, pairs = Text(), zip(sample.tokens.tolist(), sample.answered.tolist(), strict=True)
    for answered, run in groupby(pairs, lambda pair: pair[1]):
        words = decoded([token for token, _ in run])
        text.append(f"[[{words}]]" if answered else words, "green" if answered else "dim")
    return text


def _check_template(setup: Setup) -> Iterator[Finding]:
    data = setup.data
    if not data.audited:  # The data was already tokenized.
        return
    if faults := data.mask_faults:
        detail = (
            f"{len(faults)} of {data.audited} conversations are not trained as they are decoded"
        )
        yield Finding("template", "FAIL", printable(f"{detail}; the first is {faults[0]}"))
    else:
        detail = "each answer is trained once, after the tokens that prompt it in decoding"
        yield Finding("template", "ok", f"in {data.audited} conversations, {detail}")
    for omission, count in data.masker.omissions.items():
        yield Finding("template", "warn", f"{count} {omission}")


def _check_disk(setup: Setup) -> Iterator[Finding]:
    parameters = sum(each.numel() for each in setup.kind.empty(setup.config).parameters())
    # The disk must hold two checkpoints, each with weights and two moments, and three heads.
    needs = [(setup.work, parameters * (2 * 3 * 4 + 3 * 4), "checkpoints", "--output-dir")]
    if isinstance(setup.features, CachedFeatures):
        fix = "--feature-dir, or --features online"
        needs.append((setup.features.shards.folder, setup.features.missing_bytes, "features", fix))
    claimed: dict[int, int] = {}
    for folder, size, purpose, option in needs:
        folder = folder.absolute()
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        disk = existing.stat().st_dev
        free = shutil.disk_usage(existing).free - claimed.get(disk, 0)
        claimed[disk] = size
        detail = f"{purpose} need {size / 1e9:,.2f} GB, and {free / 1e9:.1f} GB is free"
        if size < free:
            yield Finding("disk", "ok", detail)
        else:
            yield Finding("disk", "FAIL", f"{detail} in {existing}; choose another {option}")


def _compare_features(setup: Setup, ours: Tensor, theirs: Tensor, whose: str) -> Iterator[Finding]:
    names = [("taps", f"the input of layer {layer}") for layer in setup.taps]
    names.append(("norm", "the last state, after the final norm,"))
    errors = relative_errors(ours, theirs, len(names)).tolist()
    for (name, what), error in zip(names, errors, strict=True):
        detail = f"{what} is within {error:.1e} of {whose}"
        if error <= SAME:
            yield Finding(name, "ok", detail)
        else:
            cause = "features from another model, another layer, or the wrong side of the norm"
            yield Finding(name, "FAIL", f"{what} is {error:.0%} off {whose}: {cause}")


@torch.no_grad()
def _check_teacher(setup: Setup, probe: Sample) -> Finding:
    """A transformers model may change its logits in a way that `Teacher` does not reproduce."""
    output = setup.online.run(probe, ())
    features = output.features
    logits = output.logits
    rebuilt = Teacher.of(setup.models).to(features.device)(features[:, -1:])
    rebuilt = rebuilt.masked_fill(logits.isneginf(), -torch.inf)  # A model may suppress tokens.
    distance = float((rebuilt.float().softmax(-1) - logits.float().softmax(-1)).abs().sum() / 2)
    detail = f"the distribution rebuilt from a feature is within {distance:.1e} of the target's"
    return Finding("teacher", "ok" if distance <= SAME else "warn", detail)


def _disagreement(logits: Tensor, guess: Guess, vocabulary: Tensor) -> float:
    """Only the gaps between the best tokens are compared, because a drafter may scale them all."""
    scores = guess.log_probabilities.flatten()
    best, places = scores.topk(min(8, len(scores)))
    if guess.tokens is not None:
        places = torch.searchsorted(vocabulary.to(places.device), guess.tokens.flatten()[places])
    errors = logits[places] - best
    return float((errors - errors[0]).abs().nan_to_num(torch.inf).max())


@torch.no_grad()
def _check_agreement(setup: Setup, head: Head, probe: Sample, features: Tensor) -> Finding:
    """Compare the head's training unroll with the drafts of its saved files."""
    models = setup.models
    device, dtype = models.draft_placement.device, models.placement.dtype
    text, features = probe.tokens[None].to(device), features[None, :-1].to(device)
    tokens = text[:, 1:]
    levels = min(PAPER_CHAIN, tokens.shape[1], setup.config.levels or PAPER_CHAIN)
    known = tokens.shape[1] - levels + 1
    with tempfile.TemporaryDirectory() as folder:
        setup.save(Path(folder), head, "float32")
        drafting = load_head(models, open_head(models, folder, kind=setup.kind.name)).start(
            1, text.shape[1]
        )
    drafting.advance(
        Committed(
            counts=[known],
            tokens=text[:, :known],
            next_tokens=tokens[:, :known],
            features=features[:, :known].to(dtype),
        )
    )
    trained = without_scaling(setup.kind, head).float().to(device)
    own: Sequence[Callable[[Tensor], Tensor]] = trained.output_layers()
    layers = own or [models.draft_lm_head(setup.vocabulary.ids)]
    trained.read_embeddings(models.embeddings().__getitem__)
    gap = 0.0
    embeddings = models.embeddings()[tokens.cpu()].to(features)
    for level, guesses in enumerate(trained.unroll(tokens, embeddings, features, levels)):
        column = known - 1 + level
        if level:
            drafting.descend(torch.zeros_like(tokens[:, :1]), tokens[:, column, None])
        guess, bias = guesses[0, column], trained.bias_weight()
        guess, extra = guess.tensor_split([len(guess) - (0 if bias is None else bias.shape[1])])
        logits = of_level(layers, level)(guess if own else guess.to(dtype)).float()
        logits = logits if bias is None else logits + bias @ extra.float()
        gap = max(gap, _disagreement(logits, drafting.guess(), setup.vocabulary.ids))
    detail = f"training and decoding log-probabilities differ by {gap:.1e} over {levels} levels"
    return Finding(
        "agreement", "ok" if gap < (0.02 if dtype.itemsize > 2 else 1) else "FAIL", detail
    )
