"""Read the data of a run into a corpus, and keep a record of what went wrong on the way."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from eagle.conversations.schema import Conversation
from eagle.errors import EagleError, require
from eagle.models.target import Target
from eagle.train.data.conversations import read_conversations
from eagle.train.data.corpus import MAX_HELD_OUT, Corpus, Sample, cut_to_length
from eagle.train.data.feature_files import FeatureFiles, find_feature_files
from eagle.train.data.mask_audit import audit_masks
from eagle.train.data.masked_sequence import MaskedSequence
from eagle.train.data.masks import Masker
from eagle.train.data.per_answer_masks import masker_for
from eagle.train.data.skipped import Skipped
from eagle.train.options import DataOptions, Hyperparameters
from eagle.utils.progress import progress_bar

# Training checks the loss masks of this many conversations. `eagle check` checks all of them.
AUDITED_IN_TRAINING = 256

# `eagle check` reads one of these rows if it is given no --data.
_BUILT_IN_MESSAGES = {
    "messages": [
        {"role": "user", "content": "Which planet is nearest to the sun?"},
        {"role": "assistant", "content": "Mercury is nearest to the sun, and Venus comes next."},
    ]
}
_BUILT_IN_TOKENS = {"input_ids": list(range(8)), "loss_mask": [0, 0, 0, 0, 1, 1, 1, 1]}


class TrainingData:
    """The samples of --data and --test-data, divided into `training` and `held_out`.

    A `Masker` tokenizes each conversation and makes its loss mask. The loss masks of the first
    `audits` conversations are checked, and each fault is described in `mask_faults`.
    """

    def __init__(
        self,
        options: DataOptions,
        settings: Hyperparameters,
        target: Target,
        num_taps: int,
        *,
        audits: float = AUDITED_IN_TRAINING,
        earlier_masker: Masker | None = None,
        skipped: Skipped | None = None,
    ) -> None:
        """Read and tokenize all the data.

        `audits` is the number of conversations whose loss masks are checked, or `math.inf` for all.
        `earlier_masker` is the `Masker` of an earlier release of this package. If it is given, the
        data is read as that release read it, to check that a resumed run's data is unchanged.
        """
        self._options = options
        self._target = target
        self._max_audits = audits
        self._earlier_masker = earlier_masker

        self.max_length = min(settings.max_length, target.shape.rope.positions)
        self.feature_files = FeatureFiles(target.shape, num_taps)
        self.skipped = Skipped() if skipped is None else skipped
        self.num_audited = 0
        self.mask_faults: list[str] = []
        # These are the values of --processor-kwargs with which the images were distilled.
        self.distilled_processor_kwargs: set[str] = set()
        self.corpus = Corpus()
        self._kept_answer_tokens = 0
        self._cut_answer_tokens = 0

        self._read(options.data, max_conversations=None)
        # The share is taken now, so that it does not count --test-data.
        self.cut_share = self._share_of_answers_cut()

        test_start = None
        if options.test_data:
            test_start = len(self.corpus)
            self._read(options.test_data, MAX_HELD_OUT)
            test_data_has_files = self.corpus[-1].feature_file is not None
            require(
                test_data_has_files == self.has_feature_files,
                "--data and --test-data must both be conversations, or both feature files",
            )
        self.training, self.held_out = self.corpus.split(settings.held_out, test_start)
        require(self.training, "every conversation of --data is in --test-data too")

    @property
    def has_feature_files(self) -> bool:
        """Whether --data is a folder of feature files, so that the target need not run."""
        return self.corpus[0].feature_file is not None

    @cached_property
    def masker(self) -> Masker:
        """The `Masker` that tokenizes conversations.

        It is made at its first use, because rows of token ids and feature files need none.
        """
        if self._earlier_masker is not None:
            return self._earlier_masker
        return masker_for(self._target, self.max_length)

    def _share_of_answers_cut(self) -> float:
        """Return the share of the data's answer tokens that are lost to `max_length`, so far.

        Tokens are lost in three ways, each with its own counter. A sample's end is cut off, or a
        whole row is skipped, or the masker does not even tokenize text that lies past the limit.
        """
        cut_tokens = self._cut_answer_tokens + self.skipped.cut_tokens
        # `masker` is a `cached_property`, so it appears in `vars` only once it has been used.
        has_used_masker = "masker" in vars(self)
        if has_used_masker:
            cut_tokens += self.masker.unread_tokens
        return cut_tokens / (cut_tokens + self._kept_answer_tokens)

    def _read(self, source: str | None, max_conversations: int | None) -> None:
        """Add the conversations of `source` to the corpus, and raise if none of them is usable."""
        samples_before = len(self.corpus)
        skipped_before = len(self.skipped.rows)
        with progress_bar("reading the data", None, "conversation") as bar:
            for samples in islice(self._samples_by_conversation(source), max_conversations):
                self.corpus.append(*samples)
                for sample in samples:
                    self._kept_answer_tokens += int(sample.answered.sum())
                    self._cut_answer_tokens += sample.cut_tokens
                bar.update()

        if len(self.corpus) == samples_before:
            name = source if source else "the built-in conversation"
            skipped_rows = self.skipped.rows[skipped_before:]
            counts = f"{len(skipped_rows)} rows read, {len(skipped_rows)} skipped"
            example = f"; the first is {skipped_rows[0]}" if skipped_rows else ""
            raise EagleError(f"{name} has no token to train on: {counts}{example}")

    def _samples_by_conversation(self, source: str | None) -> Iterator[list[Sample]]:
        if source is None:
            row = _BUILT_IN_MESSAGES if self._target.has_tokenizer else _BUILT_IN_TOKENS
            return self._tokenize([("built in", Conversation.model_validate(row))])

        files = find_feature_files(source)
        if files:
            samples = self.feature_files.samples(files, self.max_length, self.skipped)
            return ([sample] for sample in samples)

        options = self._options
        rows = read_conversations(source, self.skipped, options.data_config, options.data_split)
        return self._tokenize(rows)

    def _tokenize(self, rows: Iterable[tuple[str, Conversation]]) -> Iterator[list[Sample]]:
        """Yield the samples of each conversation. One that cannot be trained on is skipped."""
        for location, conversation in rows:
            # `_earlier_masker` is set only to reproduce the data of a run from an earlier release.
            # Rows in a format that such a release could not read must then be skipped.
            if self._earlier_masker and conversation.is_new_form:
                continue
            try:
                stored_sequence = self._stored_sequence(conversation)
                if stored_sequence is None:
                    sequences = self.masker.sequences(conversation)
                else:
                    sequences = [stored_sequence]
                samples = [
                    cut_to_length(sequence.as_sample(location), self.max_length)
                    for sequence in sequences
                ]
            except EagleError as error:
                self.skipped.add(location, error)
                continue

            if conversation.processor_kwargs and any(sample.images for sample in samples):
                self.distilled_processor_kwargs.add(str(conversation.processor_kwargs))
            if stored_sequence is None and self.masker.needs_audit:
                self._audit(location, conversation, sequences)
            yield samples

    def _stored_sequence(self, conversation: Conversation) -> MaskedSequence | None:
        """Return the row's own `input_ids` and `loss_mask`, or None if it must be tokenized."""
        tokenized = conversation.tokenized(self._target.shape.vocab_size)
        if tokenized is None:
            return None
        # Some targets also read a source text or audio, which a row of token ids does not have.
        require(
            not self._target.needs_inputs,
            "its input_ids lack the inputs that this target reads beside them; give messages",
        )
        tokens, answered = tokenized
        return MaskedSequence(tokens, answered)

    def _audit(
        self, location: str, conversation: Conversation, sequences: list[MaskedSequence]
    ) -> None:
        if self.num_audited >= self._max_audits:
            return
        self.num_audited += 1
        fault = audit_masks(self.masker.chat, conversation, sequences, self.max_length)
        if fault:
            self.mask_faults.append(f"{location}: {fault}")
