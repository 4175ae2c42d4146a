"""The loader of `--drafter memory`, which fills the drafter's memory from answer files.

That drafter proposes the tokens that followed the same context in earlier answers. Its loader lives
here, and not beside the drafter, because `eagle.drafters` may not import the reader of answer
files.
"""

import logging
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle.drafters.loader import DrafterLoader
from eagle.drafters.memory import Memory
from eagle.errors import require
from eagle.evaluation.answers.reader import AnswerReader
from eagle.models.loaded import Models
from eagle.options import DraftOptions


class MemoryLoader(DrafterLoader):
    """Loads the drafter that copies from earlier answers, starting with `--memory-file`."""

    reads = ("memory_file",)  # This names the option that gives the drafter's file.
    learns = True
    is_shared = False  # The runs of a sweep must not copy from each other's answers.

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._memory_file = options.memory_file
        self._max_tokens = options.memory_tokens
        # `learner` is the drafter's `Memory`, which is filled from the file on first use. Using it
        # now means that a bad file is refused before any weights are loaded.
        _ = self.learner

    @property
    def record(self) -> dict[str, Any]:
        return {
            "memory_file": str(self._memory_file) if self._memory_file else None,
            "memory_tokens": self._max_tokens,
        }

    @cached_property
    def learner(self) -> Memory:
        memory = Memory(self._max_tokens)
        if self._memory_file:
            self._remember_answers(memory, self._memory_file)
        return memory

    def load(self) -> Memory:
        return self.learner

    def resume(self, answer_file: Path) -> None:
        self._remember_answers(self.learner, answer_file)

    def _remember_answers(self, memory: Memory, path: Path) -> None:
        reader = AnswerReader(path)
        for answer in reader:
            require(
                all(choice.per_turn is not None for choice in answer.choices),
                f"{path} holds no token ids; answer its questions with `eagle eval`",
            )
            for turn in answer.logged_turns():
                require(
                    max(turn.token_ids) < self.vocab_size,
                    f"{path} has tokens outside this target's vocabulary of {self.vocab_size}",
                )
                # A server keeps each client's answers apart. Those without a client id share "".
                client_id = turn.owner or ""
                memory.remember(client_id, turn.prompt_ids or [], turn.token_ids)
        half_written_line_warning = reader.torn
        if half_written_line_warning:
            logging.getLogger(__name__).warning("%s", half_written_line_warning)

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        return options.memory_file, options.memory_tokens
