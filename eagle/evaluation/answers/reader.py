"""Read an answer file a line at a time, and check that all its lines belong to one run."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from eagle.conversations.image_parts import with_absolute_paths
from eagle.conversations.script import Script
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.ids import IdAssigner
from eagle.migrations import PROCESSOR_OPTIONS, changed_options
from eagle.utils.records import stream_records

# These paths may differ between the lines of one run, because the weights are identified by their
# fingerprints.
_MOVABLE_PATHS = {"base_model_path", "ea_model_path", "memory_file"}
# These options have no effect at temperature 0, where every lossless rule accepts the same tokens.
_SAMPLING_ONLY_OPTIONS = {"accept", "greedy_draft"}
# A replay, a server and an RL run each set one of these in their options. Other runs set none.
_KINDS_OF_RUN = ("replayed", "served", "rollouts")
_TARGET_HASHES = ("target_weights", "target_config", "tokenizer_or_chat_template")


class AnswerReader:
    """Iterates once over the lines of an answer file.

    After the iteration, the attributes describe the whole file. With `only`, every line is still
    checked and counted, but just the lines with those question ids are yielded.
    """

    first: AnswerLine
    """The file's first line. Every other line has the same options."""

    def __init__(self, path: Path, only: Collection[str] | None = None) -> None:
        self.path = path
        self.only = only
        """The ids of the questions whose lines are yielded, or None for all of them."""
        self.count = 0
        """The number of lines that have been read."""
        self.torn: str | None = None
        """A message about the file's last line if that line is half written, and otherwise None."""
        self.planned = 0
        """The number of questions that the file will hold when its run is finished, if known."""
        self._ids = IdAssigner()

    def __iter__(self) -> Iterator[AnswerLine]:
        for where, answer in stream_records(self.path, AnswerLine, self._note_torn_line):
            if self.count == 0:
                self.first = answer
            self._require_same_run(answer, where)
            if answer.script:  # The paths of its images are relative to the answer file.
                messages = with_absolute_paths(answer.script.messages, self.path.absolute().parent)
                answer.script = Script(messages, answer.script.variables)

            answer.question_id = self._ids.assign(answer.question_id, where)
            # A line may record how many questions the file will hold when its run is finished.
            self.planned = answer.run.planned if answer.run and answer.run.planned else 0
            self.count += 1
            if self.only is None or str(answer.question_id) in self.only:
                yield answer

    def answers(self) -> Iterator[AnswerLine]:
        """Iterate over the answers, and refuse a file that has none."""
        yield from self
        if self.count == 0:
            cause = f": {self.torn}" if self.torn else ""
            raise EagleError(f"{self.path} holds no answers{cause}")

    @property
    def has_ids(self) -> bool:
        """Whether any line gives its question's id. Lines without one are numbered from 1."""
        return self._ids.num_generated < self.count

    @property
    def truncation(self) -> str | None:
        """A message that says how the file is known to end early, or None if it is complete."""
        if self.torn is None and self.count < self.planned:
            return f"{self.path} holds {self.count} of its run's {self.planned} questions"
        return self.torn

    def _require_same_run(self, answer: AnswerLine, where: str) -> None:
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

    def _note_torn_line(self, message: str) -> None:
        self.torn = message


def changed_settings(stored: dict[str, Any], current: dict[str, Any]) -> set[str]:
    """Return the names of the options that make `stored` and `current` two different runs.

    Differences that do not matter, such as a moved folder of weights, are left out.
    """
    if stored == current:
        return set()

    changed = changed_options(stored, current)
    # `changed_options` ignores keys that `stored` lacks. An ordinary run lacks all of
    # `_KINDS_OF_RUN`, so those are compared here.
    changed |= {key for key in _KINDS_OF_RUN if stored.get(key) != current.get(key)}

    # The default of `quantize_drafter` depends on the tree. So if the tree has changed, a change of
    # `quantize_drafter` is not reported as well.
    if "tree" in changed:
        changed.discard("quantize_drafter")
    changed -= _MOVABLE_PATHS
    if stored.get("drafter_fingerprint"):  # The fingerprint identifies the drafter wherever it is.
        changed.discard("drafter_path")
    # At temperature 0, every lossless acceptance rule accepts the same tokens. A lossy one may not.
    if stored.get("temperature") == 0 and not stored.get("lossy"):
        changed -= _SAMPLING_ONLY_OPTIONS
    return changed


def differing_options(
    names: Iterable[str], first: dict[str, Any], second: dict[str, Any]
) -> list[str]:
    """Return the options in `names` whose values differ between two runs.

    The result can also name options that are not in `names`. The logits processors' options and the
    hashes of the target are always compared, if both runs record them.
    """
    compared = list(names)
    if first and second:
        compared += PROCESSOR_OPTIONS
    compared += [name for name in _TARGET_HASHES if name in first and name in second]
    return [name for name in compared if first.get(name) != second.get(name)]
