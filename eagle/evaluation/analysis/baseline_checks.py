"""Check that a baseline is a fair comparison. A slow baseline would flatter any method."""

from eagle.evaluation.analysis.diagnosis import LOW_TAU
from eagle.evaluation.analysis.metrics import Totals, ratio
from eagle.evaluation.answers.reader import differing_options
from eagle.evaluation.answers.schema import RunRecord

_TIMING_NOISE = 1.25  # Two timings of the same work seldom differ by a larger factor.
_OPTIONS_TO_MATCH = (
    "target_fingerprint",
    "chat_template",
    "system_prompt",
    "temperature",
    "top_p",
    "sample_top_k",
    "max_new_tokens",
    "device",
    "dtype",
    "kernels",
    "batch_size",
)
_HARDWARE_TO_MATCH = ("system", "cpu_capability", "threads", "gpu", "ranks")


def baseline_warnings(
    totals: Totals, base: Totals, record: RunRecord | None, base_record: RunRecord | None
) -> list[str]:
    """Return warnings about anything other than speculation that may have changed the speedup.

    `record` and `base_record` hold each run's options and hardware. A record is None if the answer
    file was written by another program, such as upstream EAGLE.
    """
    if totals.wall_time is None or base.wall_time is None:
        return []  # A replayed run was never timed, so it has no measured speedup.

    warnings = []
    evidence = _evidence_of_slow_baseline(totals, base) if base.tokens_per_second else None
    if evidence:
        warnings.append(
            f"the baseline, at {base.tokens_per_second:.1f} tokens/s, looks slow and may inflate "
            f"the speedup: {evidence}"
        )
    # The break-even tau is the time of a round, divided by the baseline's time for a token. It is
    # normally read as a number of plain decoding steps, which is wrong if the baseline speculates.
    baseline_speculates = base.drafted or (base.tau or 0) > LOW_TAU
    if baseline_speculates:
        warnings.append("the baseline drafts too, so break-even tau is not in plain steps")

    if record and base_record:
        differing = _differing_settings(record, base_record)
        if differing:
            warnings.append(f"the baseline's run differs in {', '.join(differing)}")
    elif record or base_record:
        warnings.append("the files come from different programs, so their decoders differ too")
    return warnings


def _differing_settings(record: RunRecord, base_record: RunRecord) -> list[str]:
    """Return the names of the options and the hardware that should match but do not."""
    names = differing_options(_OPTIONS_TO_MATCH, record.options, base_record.options)
    if record.options.get("backend", "fast") != base_record.options.get("backend", "fast"):
        names.append("backend")
    for name in _HARDWARE_TO_MATCH:
        if record.hardware.get(name) != base_record.hardware.get(name):
            names.append(name)
    return names


def _evidence_of_slow_baseline(totals: Totals, base: Totals) -> str | None:
    """Describe how the baseline was slower than this run at the same work, or return None."""
    round_seconds, step_seconds = totals.round_and_step_seconds(base)
    if round_seconds and step_seconds:
        # Even without its drafting, a round does at least the work of one step of plain decoding.
        # So the baseline's step should not take longer than the rest of a round.
        draft_seconds = (totals.draft_time or 0.0) / totals.rounds
        target_seconds = round_seconds - draft_seconds
        if step_seconds > _TIMING_NOISE * target_seconds:
            return (
                f"it takes {1000 * step_seconds:.1f} ms for a token, where this run's target takes "
                f"{1000 * target_seconds:.1f} ms for a whole round"
            )

    prefill_ratio = ratio(base.prefill_time, totals.prefill_time)
    if prefill_ratio and prefill_ratio > _TIMING_NOISE:
        return f"its prefill takes {prefill_ratio:.1f} times as long"
    return None
