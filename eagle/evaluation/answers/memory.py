"""Open --drafter memory, and fill it from answer files."""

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
    reads = ("memory_file",)
    learns, is_shared = True, False  # The arms of a sweep must not copy from each other.

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._file, self._most = options.memory_file, options.memory_tokens
        _ = self.learner  # A bad file is refused before any weights load.

    @property
    def record(self) -> dict[str, Any]:
        return {"memory_file": self._file and str(self._file), "memory_tokens": self._most}

    @cached_property
    def learner(self) -> Memory:
        memory = Memory(self._most)
        if self._file:
            self._fill(memory, self._file)
        return memory

    def load(self) -> Memory:
        return self.learner

    def resume(self, answer_file: Path) -> None:
        self._fill(self.learner, answer_file)

    def _fill(self, memory: Memory, path: Path) -> None:
        reader = AnswerReader(path)
        for answer in reader:
            require(
                all(choice.per_turn is not None for choice in answer.choices),
                f"{path} holds no token ids; answer its questions with `eagle eval`",
            )
            for turn in (turn for choice in answer.choices for turn in choice.per_turn or ()):
                require(
                    max(turn.token_ids) < self.vocab_size,
                    f"{path} has tokens outside this target's vocabulary of {self.vocab_size}",
                )
                memory.remember(turn.owner or "", turn.prompt_ids or [], turn.token_ids)
        if reader.torn:
            logging.getLogger(__name__).warning("%s", reader.torn)

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        return options.memory_file, options.memory_tokens
