"""Prepare a training run, or a check of one: choose the head, and read the data."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from eagle import registry
from eagle.backends.cuda.flex import FlexAttention
from eagle.core.noise import derive_seed
from eagle.drafters.head import open_head, own_head
from eagle.errors import require
from eagle.heads.base import Fields, Head
from eagle.heads.checked import check_network
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.kind import HeadKind
from eagle.heads.storage import StoredHead, save_head
from eagle.models.loaded import Models
from eagle.models.outer import OuterTarget, is_outer
from eagle.nn.hub import no_tensor
from eagle.nn.packing import Packing
from eagle.nn.ranges import RangeAttention, attend_in_tiles
from eagle.options import TargetOptions, flag
from eagle.train.copied_layers import check_copied_layers, copy_layers
from eagle.train.data.batches import Batcher
from eagle.train.data.corpus import Corpus
from eagle.train.data.features import CachedFeatures, Features, OnlineFeatures
from eagle.train.data.reading import AUDITED, TrainingData
from eagle.train.data.sharded_features import ShardedFeatures
from eagle.train.data.vocabulary import DraftVocabulary, TokenCounts
from eagle.train.drafts import Unroller
from eagle.train.input_scaling import without_scaling
from eagle.train.losses import find_loss
from eagle.train.options import HeadOptions, Hyperparameters, TrainOptions
from eagle.train.teacher import Teacher

# The features' statistics come from this many conversations, and this many tokens of each.
_SCALE_SAMPLES, _SCALE_TOKENS = 32, 256
# A head that does not take one of these options refuses it.
_SHAPE_OPTIONS = (
    "intermediate_size",
    "draft_vocab_size",
    "fc_norm",
    "norm_output",
    "num_layers",
    "block_size",
    "markov_rank",
)
_ALSO_OF_THE_SHAPE = ("unroll", "confidence_weight")


def open_models(options: TrainOptions) -> Models:
    """Only the weights that this rank needs are downloaded."""
    if options.plan:  # A plan for a GPU can be made on a machine that has none.
        on_the_cpu = TargetOptions(
            options.target.base_model_path, options.target.chat_template, "cpu"
        )
        return Models(on_the_cpu, only=no_tensor)
    if options.runs_target:
        return Models(options.target)
    needs_layers = (
        options.tensor_parallel > 1 or HeadKind.named(options.shape.head).cls.ships_with_targets
    )
    return Models(options.target, only=(lambda _: True) if needs_layers else is_outer)


class Setup:
    def __init__(
        self, options: TrainOptions, models: Models | None = None, audits: float = AUDITED
    ) -> None:
        """`audits` is the number of conversations whose masks are checked."""
        options.check()
        self.options = options
        self.work = (options.output_dir or Path()) / "training"
        self.models = models or open_models(options)
        self.target = self.models.target
        self._choose_head()
        require(
            not self.target.is_probed or self.models.decoder.supports != "plain",
            f"{self.target.name} cannot verify drafts, so a head for it would never be used",
        )
        self.data = data = self.read_data(audits=audits)
        self.corpus, self.training, self.held_out = data.corpus, data.training, data.held_out
        self.counts = TokenCounts.of(self.training, self.target.shape.vocab_size)
        self.vocabulary = self._choose_vocabulary(self.counts)
        self.online = self._choose_online()
        self.features = self._choose_features()

    @property
    def width(self) -> int:
        """The numbers in one token's features."""
        return (1 + len(self.taps)) * self.target.shape.hidden_size

    @cached_property
    def packing(self) -> Packing:
        """How training attends. On a GPU, flex attention is compiled at its first use."""
        target = self.options.target
        is_on_gpu = self.models.placement.device.type == "cuda"
        attention: RangeAttention = attend_in_tiles
        if is_on_gpu and target.kernels != "plain" and target.attention != "torch":
            attention = FlexAttention()
        return Packing((), attention, self.options.recompute)

    @cached_property
    def unroller(self) -> Unroller:
        device, ids = self.models.placement.device, self.vocabulary.ids
        teacher = Teacher.of(self.models).among(ids).to(device)
        return Unroller(self.models.embeddings().to(device), teacher, ids.to(device), self.packing)

    @cached_property
    def batcher(self) -> Batcher:
        """It makes batches without noise."""
        anchors = self.settings.anchors if self.kind.cls.draws_anchors else None
        return Batcher(self.target.shape.hidden_size, self.models.placement.device, anchors=anchors)

    def read_data(self, **how: Any) -> TrainingData:
        return TrainingData(self.options.source, self.settings, self.target, len(self.taps), **how)

    def vocabulary_of(self, corpus: Corpus) -> Tensor:
        """Return the draft vocabulary that a run on other data would have."""
        return self._choose_vocabulary(TokenCounts.of(corpus, self.target.shape.vocab_size)).ids

    def continue_with(self, fields: Fields, vocabulary: Tensor) -> None:
        """A resumed head keeps the config and the draft vocabulary that it began with."""
        self.fields, self.config = fields, self.kind.parse_config(fields, self.work)
        self.vocabulary = DraftVocabulary(self.counts, len(vocabulary), vocabulary)

    @torch.no_grad()
    def first_head(self, scale_samples: int = _SCALE_SAMPLES) -> tuple[Head, FeatureStatistics]:
        """Return the head that training starts from, on the CPU, and its inputs' statistics."""
        samples = self.training.spaced(scale_samples)
        features = [
            # The first token is left out, because its states are thousands of times larger.
            self.features.read(sample).cpu()[1:][sample.answered[1:]][:_SCALE_TOKENS].clone()
            for sample in samples
        ]
        tokens = torch.cat([sample.tokens[:_SCALE_TOKENS] for sample in samples])
        embedding_rms = self.models.embeddings()[tokens].float().square().mean().sqrt()
        statistics = FeatureStatistics(torch.cat(features), embedding_rms)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(self.settings.seed, "weights"))
            head = self.kind.cls(self.config)
            if self.kind.is_plugin:
                check_network(head.eval(), len(self.taps))
            if self.start:
                head.start_from(self.start.weights(), statistics)
            else:
                copy_layers(self.options.shape.copy_layers, head, self.target)
                head.initialize(statistics, self.models.lm_head()[self.vocabulary.ids])
        return head.train(), statistics

    def save(self, folder: Path, head: Head, dtype: str, **provenance: object) -> None:
        save_head(
            folder,
            self.kind,
            without_scaling(self.kind, head),
            self.fields,
            provenance={
                "target_fingerprint": self.target.fingerprint,
                "target_layers": self.target.shape.layers,
                "embedding_scale": self.target.shape.embedding_scale,
                **provenance,
            },
            vocabulary=self.vocabulary.ids,
            dtype=getattr(torch, dtype),
        )

    def _choose_head(self) -> None:
        shape = self.options.shape
        start = shape.init_from
        if not start and HeadKind.named(shape.head).cls.ships_with_targets:
            start = own_head(self.target)
        self.start = self._open_start(start) if start else None
        if self.start:
            self.kind = self.start.kind
            changes = registry.accepted_options(self.kind.cls.changed_fields, vars(shape))
            self.fields = self.kind.cls.changed_fields(self.start.fields, **changes)
        else:
            self.kind = HeadKind.named(shape.head)
            offered = vars(shape) | {
                name: getattr(self.options.training, name) for name in _ALSO_OF_THE_SHAPE
            }
            taken = registry.accepted_options(self.kind.cls.new_fields, offered)
            for option in (*_SHAPE_OPTIONS, "taps"):
                applies = option in taken or not offered[option]
                require(applies, f"{flag(option)} does not apply to --head {shape.head}")
            self.fields = self.kind.new_fields(self.target.shape, **taken)
        self.config = self.kind.parse_config(self.fields, self.target.name)
        require(not self.config.soft_cap, "training does not apply final_logit_softcapping")
        self.taps = self.config.taps_in(self.target.shape)
        empty = self.kind.empty(self.config)
        if shape.copy_layers:
            check_copied_layers(shape.copy_layers, empty, self.target)
        self.settings = self._settings_for(empty)

    def _settings_for(self, head: Head) -> Hyperparameters:
        """Fill in the options whose values depend on the kind of head."""
        settings, name = self.options.training, self.kind.name
        find_loss(settings.loss)  # A broken plug-in is refused before the data is read.
        if settings.feature_weight is None:
            settings = replace(settings, feature_weight=head.feature_weight or 0.0)
        require(
            settings.feature_weight or settings.token_weight or settings.tv_weight,
            "--feature-weight, --token-weight and --tv-weight are all 0, so nothing is learnt",
        )
        widths = {layer.in_features for layer in head.output_layers()}
        has_feature = head.feature_weight is not None and widths <= {self.config.target_hidden_size}
        require(
            has_feature or not settings.feature_weight,
            f"--head {name} does not predict the target's feature, so it has no --feature-weight",
        )
        require(
            widths or not settings.train_lm_head,
            f"--head {name} uses the target's output layer, so it has no --train-lm-head",
        )
        trains_output = settings.train_lm_head or (
            bool(widths) and head.always_trains_output_layers
        )
        unroll = self.config.levels or settings.unroll
        confidence = registry.accepted_options(head.begin_training, vars(settings))
        require(
            "confidence_weight" in confidence or not settings.confidence_weight,
            f"--head {name} has no confidence, so it has no --confidence-weight",
        )
        return replace(
            settings,
            unroll=unroll,
            train_lm_head=trains_output,
            confidence_weight=1.0
            if settings.confidence_weight is None
            else settings.confidence_weight,
            eval_text=settings.eval_text or ("decoded" if self.options.runs_target else "stored"),
        )

    def _open_start(self, name: str) -> StoredHead:
        shape = self.options.shape
        start = open_head(self.models, name, shape.taps, shape.head)
        if shape.head not in (HeadOptions.head, start.kind.name) and not start.kind.is_plugin:
            message = "--head %s has no effect, because %s is a head of the kind %s"
            logging.getLogger(__name__).warning(message, shape.head, name, start.kind.name)
        for option in _SHAPE_OPTIONS:
            asked, own = getattr(shape, option), getattr(start.config, option, None)
            require(not asked or asked == own, f"{name} has {option} {own}, which training keeps")
        start.require_embeddings(self.models.embeddings)
        return start

    def _choose_vocabulary(self, counts: TokenCounts) -> DraftVocabulary:
        kept = self.start.vocabulary if self.start else None
        return DraftVocabulary(counts, self.config.draft_vocab_size, kept)

    def _choose_online(self) -> OnlineFeatures:
        packing, size = (lambda: self.packing), self.options.tensor_parallel
        if size == 1:
            return OnlineFeatures(self.models, self.taps, packing)
        return ShardedFeatures(self.models, self.taps, packing, size)

    def _choose_features(self) -> Features:
        source = self.options.source
        if self.corpus[0].file:
            return self.data.files
        if source.features == "online" or (source.features == "server" and self.options.plan):
            return self.online
        if source.features == "server":
            from eagle.train.data.served_features import ServedFeatures  # It needs pydantic.

            require(isinstance(self.target, OuterTarget), "use eagle.train() for --features server")
            target = cast(OuterTarget, self.target)
            return ServedFeatures(target, self.taps, self.options.client, source.feature_dir)
        folder = source.feature_dir or self.work / "features"
        return CachedFeatures(self.online, folder, self.corpus, source.feature_dtype)
