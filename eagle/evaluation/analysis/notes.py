"""The notes of a summary, which tell the reader what its figures do and do not mean."""

from collections.abc import Sequence

from eagle.errors import some_of
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.analysis.run_log import RunLog
from eagle.evaluation.answers.schema import AnswerLine

NOT_INTERLEAVED_NOTE = (
    "the runs were not interleaved, so changes in the machine's speed affect the speedup; use "
    "`eagle eval --paired`"
)
_LOSSY_NOTE = (
    "this run is lossy: its acceptance rule does not keep the target's distribution, so its tau "
    "and speed are not comparable with a lossless rule's"
)
_RULE_NOTES = {
    "exact": "these drafts were accepted under --accept exact; upstream EAGLE's figures at a "
    "temperature come from --accept rejection, which accepts at another rate",
    "rejection": "--accept rejection keeps the target's distribution, but not plain sampling's "
    "tokens",
    "block": "--accept block keeps the target's distribution, but not plain sampling's tokens",
}
_MAX_LISTED_TEMPERATURES = 8
# A note appears if drafting was paused in more than this share of the rounds.
_NOTABLE_PAUSED_SHARE = 0.1


def sampling_notes(first_line: AnswerLine, served_temperatures: Sequence[float]) -> list[str]:
    """Return notes on how the temperature and the acceptance rule affect the figures.

    `served_temperatures` holds the distinct temperatures of a server's requests. It is empty for
    any other file.
    """
    notes = []
    if len(served_temperatures) > 1:
        written = [f"{temperature:g}" for temperature in served_temperatures]
        listed = some_of(written, _MAX_LISTED_TEMPERATURES)
        notes.append(
            f"the requests have different temperatures ({listed}), and tau depends on that"
        )

    if served_temperatures:
        is_sampled = any(served_temperatures)
    else:
        is_sampled = bool(first_line.options.get("temperature"))
    rule = str(first_line.options.get("accept"))
    if first_line.is_lossy:
        notes.append(_LOSSY_NOTE)
    elif is_sampled and first_line.tree and rule in _RULE_NOTES:
        notes.append(_RULE_NOTES[rule])
    return notes


def foreign_file_notes(first_line: AnswerLine, totals: Totals) -> list[str]:
    """Return notes on the figures that another program's file lacks, or defines differently."""
    is_our_file = totals.prefill_time is not None or first_line.replay is not None
    if is_our_file:
        return []

    notes = []
    if totals.alpha_num:
        notes.append(
            "upstream's alpha counts cover each question's last turn only. By default they come "
            "from a tree and count a leaf as a rejection, so they are not the papers' n-alpha"
        )
    if totals.lengths is None and first_line.choices[0].idxs:
        notes.append("upstream's idxs is rounds - 1, so tau is sum(new_tokens) / sum(idxs + 1)")

    missing = []
    if totals.rounds is None:
        missing.append("tau")
    if totals.lengths is None:
        missing.append("accept lengths")
    if not totals.alpha_num:
        missing.append("n-alpha")
    missing += ["drafted nodes", "why rounds end", "or where the time goes"]
    notes.append(f"this file does not record {', '.join(missing)}")
    return notes


def learning_note(totals: Totals) -> str:
    note = "the drafter learnt from earlier answers, so these figures depend on their order"
    if totals.learning_time:
        note += f"; learning took {totals.learning_time:.1f} s, which no speed includes"
    return note


def replay_notes(run: RunLog, totals: Totals) -> list[str]:
    """Return notes on how a replay's figures may differ from a live run's.

    A replay works out its rounds from finished answers, without decoding them again.
    """
    replay = run.reader.first.replay
    if replay is None:
        return []

    notes = [f"these rounds were replayed from {replay.source}, so they have no times"]
    dtype = run.reader.first.options.get("dtype")
    if replay.source_dtype not in (None, dtype):
        notes.append(
            f"the source was decoded in {replay.source_dtype} and replayed in {dtype}, so the "
            "drafter read slightly other features"
        )
    has_predicted_costs = totals.round_steps is not None
    if has_predicted_costs:
        # "One row" means a batch of one request.
        notes.append("the speedup is predicted from a cost model, for one row; it was not measured")
    if run.approximate:
        notes.append(
            "the replay is approximate: the drafter reads the target's logits at rejected nodes, "
            "which a replay never computes"
        )
    return notes


def paused_drafting_notes(totals: Totals) -> list[str]:
    """Return a note if `--tree auto` skipped drafting in enough rounds to lower tau notably."""
    if totals.undrafted_rounds <= _NOTABLE_PAUSED_SHARE * totals.rounds:
        return []
    return [
        f"--tree auto paused drafting in {totals.undrafted_rounds} of {totals.rounds} rounds, "
        "and each of those counts in tau with one token"
    ]
