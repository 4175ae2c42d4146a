"""Read the data of a run into a corpus, and keep what went wrong on the way."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import torch

from eagle.errors import EagleError, require
from eagle.models.target import Target
from eagle.train.data.corpus import MAX_HELD_OUT, Corpus, Sample, make_sample
from eagle.train.data.feature_files import FeatureFiles, find_feature_files
from eagle.train.data.mask_audit import audit
from eagle.train.data.masks import Masked, Masker
from eagle.train.data.skipped import Skipped
from eagle.train.data.source_masks import masker_for
from eagle.train.options import DataOptions, Hyperparameters
from eagle.utils.terminal import progress_bar

if TYPE_CHECKING:
    from eagle.conversations.schema import Conversation

AUDITED = 256  # Training audits the masks of this many conversations. `eagle check` audits all.
_STAND_IN = [
    {"role": "user", "content": "Which planet is nearest to the sun?"},
    {"role": "assistant", "content": "Mercury is nearest to the sun, and Venus comes next."},
]
_STAND_IN_IDS = {"input_ids": list(range(8)), "loss_mask": [0, 0, 0, 0, 1, 1, 1, 1]}


class TrainingData:
    """Without --data, which only `eagle check` allows, it holds one built-in conversation."""

    def __init__(
        self,
        options: DataOptions,
        settings: Hyperparameters,
        target: Target,
        taps: int,
        *,
        audits: float = AUDITED,
        masker: Masker | None = None,  # It reads the data as an earlier format did.
        skipped: Skipped | None = None,
    ) -> None:
        self._options, self._target, self._masker, self._audits = options, target, masker, audits
        self.length = min(settings.max_length, target.shape.rope.positions)
        self.skipped, self.files = skipped or Skipped(), FeatureFiles(target.shape, taps)
        self.audited, self.mask_faults = 0, list[str]()
        self._kept = self._cut = 0  # These count the answers' tokens.
        self.corpus = Corpus()
        self._add(options.data, None)
        is_masked = "masker" in vars(self)  # Feature files and token ids need no tokenizer.
        cut = self._cut + self.skipped.cut + (self.masker.unread if is_masked else 0)
        self.cut_share = cut / (cut + self._kept)  # Of the answers' tokens in --data.
        test_from = len(self.corpus) if options.test_data else None
        if options.test_data:
            self._add(options.test_data, MAX_HELD_OUT)
            require(
                bool(self.corpus[0].file) == bool(self.corpus[-1].file),
                "--data and --test-data must both be conversations, or both feature files",
            )
        self.training, self.held_out = self.corpus.split(settings.held_out, test_from)
        require(self.training, "every conversation of --data is in --test-data too")

    @cached_property
    def masker(self) -> Masker:
        return self._masker or masker_for(self._target, self.length)

    def _add(self, source: str | None, limit: int | None) -> None:
        before, skipped_before = len(self.corpus), len(self.skipped.rows)
        with progress_bar("reading", None, "conversation") as bar:
            for samples in islice(self._conversations(source), limit):
                self.corpus.append(*samples)
                self._kept += sum(int(sample.answered.sum()) for sample in samples)
                self._cut += sum(sample.cut for sample in samples)
                bar.update()
        skipped = self.skipped.rows[skipped_before:]
        first = f"; the first is {skipped[0]}" if skipped else ""
        require(
            len(self.corpus) > before,
            f"{source or 'the built-in conversation'} has no token to train on: "
            f"{len(skipped)} rows read, {len(skipped)} skipped{first}",
        )

    def _conversations(self, source: str | None) -> Iterator[list[Sample]]:
        if source and (files := find_feature_files(source)):
            return ([each] for each in self.files.samples(files, self.length, self.skipped))
        # These need pydantic, which the GPU check does without.
        from eagle.conversations.schema import Conversation
        from eagle.train.data.conversations import read_conversations

        if source is None:
            row = {"messages": _STAND_IN} if self._target.has_tokenizer else _STAND_IN_IDS
            return self._masked([("built in", Conversation.model_validate(row))])
        part = self._options.data_config, self._options.data_split
        return self._masked(read_conversations(source, self.skipped, *part))

    def _masked(self, rows: Iterable[tuple[str, "Conversation"]]) -> Iterator[list[Sample]]:
        for where, conversation in rows:
            if self._masker and conversation.is_new_form:
                continue
            try:
                given = conversation.tokenized(self._target.shape.vocab_size)
                require(
                    not (given and self._target.needs_inputs),
                    "its input_ids lack what this target's encoder reads",
                )
                sequences = [Masked(*given)] if given else self.masker.sequences(conversation)
                samples = [
                    replace(
                        make_sample(
                            where, torch.tensor(tokens), torch.tensor(answered), self.length
                        ),
                        inputs=inputs,
                    )
                    for tokens, answered, inputs in sequences
                ]
            except EagleError as error:
                self.skipped.add(where, error)
                continue
            if self.audited < self._audits and not (self._target.needs_inputs or given):
                self.audited += 1
                if fault := audit(self.masker.chat, conversation, sequences, self.length):
                    self.mask_faults.append(f"{where}: {fault}")
            yield samples
