"""Read an answer file a line at a time, and check that its lines are one run."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from eagle.errors import require, some_of
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.ids import Ids
from eagle.migrations import PROCESSOR_OPTIONS, changed_options
from eagle.utils.records import stream_records

# These may change, because fingerprints identify the weights.
_MOVABLE = {"base_model_path", "ea_model_path", "memory_file"}
_OF_SAMPLING = {"accept", "greedy_draft"}  # Greedy decoding is the same under every lossless rule.
_MARKS = ("replayed", "served")
_TARGET_HASHES = ("target_weights", "target_config", "tokenizer_or_chat_template")


class AnswerReader:
    """After one iteration, the attributes describe the whole file.

    With `only`, every line is checked and counted, but only those with these ids are yielded.
    """

    first: AnswerLine

    def __init__(self, path: Path, only: Collection[str] | None = None) -> None:
        self.path = path
        self.only = only
        self.count = 0
        self.torn: str | None = None  # It is set if the last line is half written.
        self.planned = 0  # The questions that the finished file will hold.
        self._ids = Ids()

    def __iter__(self) -> Iterator[AnswerLine]:
        for where, answer in stream_records(self.path, AnswerLine, self._note_torn):
            if not self.count:
                self.first = answer
            require(
                bool(answer.run) == bool(self.first.run),
                f"{where}: the file mixes runs of different programs; keep each in its own file",
            )
            changed = changed_settings(self.first.options, answer.options)
            require(
                not changed,
                f"{where}: the file mixes runs that differ in {some_of(changed)}; "
                "keep each in its own file",
            )
            answer.question_id = self._ids.admit(answer.question_id, where)
            self.planned = (answer.run and answer.run.planned) or 0
            self.count += 1
            if self.only is None or str(answer.question_id) in self.only:
                yield answer

    def answers(self) -> Iterator[AnswerLine]:
        """Iterate over the answers, and refuse a file that has none."""
        yield from self
        require(self.count, ": ".join(filter(None, [f"{self.path} holds no answers", self.torn])))

    @property
    def has_ids(self) -> bool:
        return self._ids.numbered < self.count

    @property
    def truncation(self) -> str | None:
        """Return the evidence that the file ends early, if there is any."""
        if self.torn is None and self.count < self.planned:
            return f"{self.path} holds {self.count} of its run's {self.planned} questions"
        return self.torn

    def _note_torn(self, report: str) -> None:
        self.torn = report


def changed_settings(stored: dict[str, Any], current: dict[str, Any]) -> set[str]:
    if stored == current:
        return set()
    moved = _MOVABLE | ({"drafter_path"} if stored.get("drafter_fingerprint") else set())
    is_greedy = stored.get("temperature") == 0 and not stored.get("lossy")
    changed = changed_options(stored, current)
    # A live run does not record these marks, so a mark that only one side has is a change too.
    changed |= {name for name in _MARKS if stored.get(name) != current.get(name)}
    if "tree" in changed:  # The drafter's default precision follows from the tree.
        changed.discard("quantize_drafter")
    return changed - moved - (_OF_SAMPLING if is_greedy else set())


def differing(names: Iterable[str], ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """Return the `names`, the processors and the hashes of the target in which two runs differ."""
    hashes = [name for name in _TARGET_HASHES if name in ours and name in theirs]
    names = [*names, *PROCESSOR_OPTIONS] if ours and theirs else names
    return [name for name in (*names, *hashes) if ours.get(name) != theirs.get(name)]
