"""Open the head that --adapt trains while it is in use.

The head comes from the folder that --adapt names. A new folder is first given a *start head*, from
which the learning begins.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from eagle.core.drafter import Drafter
from eagle.drafters.head import has_default_head, open_head
from eagle.drafters.loader import DrafterLoader
from eagle.errors import require
from eagle.heads.files import HeadFiles
from eagle.heads.kind import HeadKind
from eagle.models.loaded import Models
from eagle.nn.weights import stored_tensors
from eagle.options import MAX_LEVELS, DraftOptions, json_object
from eagle.train.adapting.folder import AdaptFolder, StartHead
from eagle.train.adapting.learner import AdaptingHead

# The size of a new head's draft vocabulary. The answers that it learns from decide which tokens are
# in it.
_NEW_HEAD_VOCAB_SIZE = 8192
# These values of --drafter are allowed whatever kind of head the folder holds. "head" means a head
# of any kind, and the others are drafters that are not heads.
_DRAFTERS_ALLOWED_WITH_ANY_HEAD = {"head", "lookup", "memory", "model", "self"}


class AdaptingLoader(DrafterLoader):
    """Opens the folder of --adapt. The drafter itself comes from the loader's `learner`."""

    learns = True

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        assert options.adapt is not None
        self._options = options
        self._folder = AdaptFolder(options.adapt, models.target, options.head, self._start_head)
        if options.ea_model_path and self._folder.path != Path(options.ea_model_path).resolve():
            require(
                self._start_head().origin == self._folder.origin,
                f"--adapt {options.adapt} began from another head than {options.ea_model_path}; "
                "leave --ea-model-path out to go on with it, or give a new folder",
            )

        head = self._folder.open_head_in_use()
        self.name = head.kind.cls.drafter_name
        # A start head without an `origin` has random weights, so it cannot draft until it learns.
        self.starts_empty = self._folder.origin is None
        self.vocab_size = head.config.draft_vocab_size
        self.levels = head.config.levels if head.config.levels else MAX_LEVELS
        self.trained_length = head.trained_length
        self._taps = head.config.taps_in(models.target.shape)
        # This follows --quantize-drafter. If that asks for the fastest precision, int8 is used.
        self._choose_precision(fastest="int8")

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        """Open the loader, and refuse a --drafter that names another kind of head."""
        loader = super().open(name, models, options)
        for drafter in options.drafter.split("+"):
            is_plugin = ":" in drafter
            require(
                is_plugin or drafter in _DRAFTERS_ALLOWED_WITH_ANY_HEAD or drafter == loader.name,
                f"the head of --adapt needs --drafter {loader.name}",
            )
        # The loader may be an earlier call's, which had another --adapt-share.
        loader._options = replace(loader._options, adapt_share=options.adapt_share)
        if "learner" in vars(loader):
            loader.learner.time_share = options.adapt_share
        return loader

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify this drafter in an answer file.

        They name the start head and not the head in use, which changes. So the file can be resumed.
        """
        origin = self._folder.origin if self._folder.origin else {}
        return {**origin, "taps": self._taps, "adapt": True}

    @cached_property
    def learner(self) -> AdaptingHead:
        return AdaptingHead(
            self.name,
            self._models,
            self._folder,
            self.precision,
            self._options.adapt_tokens,
            self._options.adapt_share,
        )

    def load(self) -> Drafter:
        raise AssertionError("the drafter of --adapt is `learner.in_use`, and is not loaded here")

    def _start_head(self) -> StartHead:
        """Return the head of --ea-model-path, or the target's default head, or else a new one."""
        if self._options.ea_model_path or has_default_head(self._models.target):
            return self._trained_start_head()
        return self._random_start_head()

    def _trained_start_head(self) -> StartHead:
        options = self._options
        changes = json_object(options.head_config, "head_config") if options.head_config else None
        head = open_head(self._models, options.ea_model_path, options.taps, options.head, changes)
        require(
            not head.config.soft_cap and head.embedding_multiplier == 1,
            f"{head.name} scales its embeddings or caps its logits, which training does not do",
        )
        head.require_embeddings(self._models.embeddings)
        files = HeadFiles(head.config, head.fields, head.weights(), head.vocabulary)
        return StartHead(head.kind, files, origin=head.identity)

    def _random_start_head(self) -> StartHead:
        require(
            not self._options.head and not self._options.taps,
            "a new head of --adapt is EAGLE-1; leave out --head and --taps, or give "
            "--ea-model-path",
        )
        shape = self._models.target.shape
        kind = HeadKind.named("eagle1")
        vocab_size = min(_NEW_HEAD_VOCAB_SIZE, shape.vocab_size)
        fields = kind.new_fields(shape, draft_vocab_size=vocab_size)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            head = kind.cls(kind.parse_config(fields, "the new head"))
        # The lowest token ids are a placeholder, until training chooses the draft vocabulary.
        draft_vocabulary = torch.arange(vocab_size)
        files = HeadFiles(head.config, fields, stored_tensors(head), draft_vocabulary)
        return StartHead(kind, files, origin=None)

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        """Return the key under which a loader is reused. There is one loader for each folder."""
        assert options.adapt is not None
        return (options.adapt.resolve(),)
