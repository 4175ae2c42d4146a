"""Open the head of --adapt: the one in its folder, or else the one to begin from."""

from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from eagle.core.drafter import Drafter
from eagle.drafters.head import has_default_head, open_head
from eagle.drafters.loader import DrafterLoader
from eagle.errors import require
from eagle.heads.base import HeadFiles
from eagle.heads.kind import HeadKind
from eagle.models.loaded import Models
from eagle.nn.weights import stored_tensors
from eagle.options import MAX_LEVELS, DraftOptions, json_object
from eagle.train.adapting.folder import Folder, Start
from eagle.train.adapting.learner import AdaptingHead

_NEW_VOCABULARY = 8192  # A new head drafts this many tokens. Its traffic decides which.


class AdaptingLoader(DrafterLoader):
    learns = True

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        assert options.adapt is not None
        self._options = options
        self._folder = folder = Folder(options.adapt, models.target, options.head, self._start)
        if options.ea_model_path and folder.path != Path(options.ea_model_path).resolve():
            require(
                self._start()[2] == folder.origin,
                f"--adapt {options.adapt} began from another head than {options.ea_model_path}; "
                "leave --ea-model-path out to go on with it, or give a new folder",
            )
        head = folder.open()
        self.name, self.starts_empty = head.kind.cls.drafter_name, folder.origin is None
        self.vocab_size, self.levels = (
            head.config.draft_vocab_size,
            head.config.levels or MAX_LEVELS,
        )
        self._taps = head.config.taps_in(models.target.shape)
        self.trained_length = head.trained_length
        self._choose_precision("int8")

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        loader = super().open(name, models, options)
        named = {*options.drafter.split("+")} - {"head", "lookup", "memory", "model"}
        require(
            all(":" in each or each == loader.name for each in named),
            f"the head of --adapt needs --drafter {loader.name}",
        )
        return loader

    @property
    def record(self) -> dict[str, Any]:
        """It names the head that the folder began from, so that a run can be resumed."""
        return {**(self._folder.origin or {}), "taps": self._taps, "adapt": True}

    @cached_property
    def learner(self) -> AdaptingHead:
        most = self._options.adapt_tokens
        return AdaptingHead(self.name, self._models, self._folder, self.precision, most)

    def load(self) -> Drafter:
        raise AssertionError("its drafter is the one that its learner has in use")

    def _start(self) -> Start:
        options, target = self._options, self._models.target
        if not (options.ea_model_path or has_default_head(target)):
            require(not (options.head or options.taps), "a new head of --adapt is EAGLE-1")
            kind, size = HeadKind.named("eagle1"), min(_NEW_VOCABULARY, target.shape.vocab_size)
            fields = kind.new_fields(target.shape, draft_vocab_size=size)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                new = kind.cls(kind.parse_config(fields, "the new head"))
            return (
                kind,
                HeadFiles(new.config, fields, stored_tensors(new), torch.arange(size)),
                None,
            )
        changes = json_object(options.head_config, "head_config") if options.head_config else None
        head = open_head(self._models, options.ea_model_path, options.taps, options.head, changes)
        require(
            not head.config.soft_cap and head.embedding_multiplier == 1,
            f"{head.name} scales its embeddings or caps its logits, which training does not do",
        )
        head.require_embeddings(self._models.embeddings)
        files = HeadFiles(head.config, head.fields, head.weights(), head.vocabulary)
        return head.kind, files, head.identity

    @classmethod
    def _key(cls, name: str, options: DraftOptions) -> tuple[Hashable, ...]:
        return (options.adapt and options.adapt.resolve(),)
