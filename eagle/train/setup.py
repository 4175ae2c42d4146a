"""Prepare a training run, or a check of one: open the target, choose the head, read the data."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from eagle.core.noise import derive_seed
from eagle.errors import EagleError, require
from eagle.heads.base import Head
from eagle.heads.checked import check_network
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields
from eagle.heads.kind import HeadKind
from eagle.heads.saving import save_head
from eagle.models.loaded import Models
from eagle.models.outer import OuterTarget, is_outer
from eagle.nn.hub import no_tensor
from eagle.nn.packing import Packing
from eagle.options import PAPER_CHAIN_LEVELS, TargetOptions
from eagle.train.copied_layers import copy_layers
from eagle.train.data.batches import Batcher
from eagle.train.data.corpus import Corpus
from eagle.train.data.features import CachedFeatures, Features, OnlineFeatures
from eagle.train.data.reading import AUDITED_IN_TRAINING, TrainingData
from eagle.train.data.served_features import ServedFeatures
from eagle.train.data.sharded_features import ShardedFeatures
from eagle.train.data.vocabulary import DraftVocabulary, TokenCounts
from eagle.train.drafts import Unroller
from eagle.train.head_choice import choose_head
from eagle.train.input_scaling import with_scales_folded_in
from eagle.train.options import TrainOptions
from eagle.utils.progress import stage

# The features' magnitudes are measured on this many conversations, and this many tokens of each.
_STATISTICS_SAMPLES = 32
_STATISTICS_TOKENS = 256


def open_models(options: TrainOptions) -> Models:
    """Open the target, and download only the weights that this process needs."""
    target = options.target
    if options.plan:
        # --plan only estimates the size of a run. It needs neither the weights nor the GPU.
        on_the_cpu = TargetOptions(target.base_model_path, target.chat_template, device="cpu")
        return Models(on_the_cpu, only=no_tensor)
    if options.runs_target:
        return Models(target)

    # The target's layers run on a server or are sharded over ranks, so they are not loaded here.
    # The argument `only` has two effects. Giving it at all keeps the layers from being loaded. Its
    # value, a filter on tensor names, decides which files are downloaded.
    head_is_in_target = HeadKind.named(options.shape.head).cls.ships_with_targets
    # The layers' files are still needed to shard them, or to read the target's own MTP head.
    if options.tensor_parallel > 1 or head_is_in_target:
        return Models(target, only=lambda tensor_name: True)
    # `is_outer` accepts the tensors outside the layers, such as the embeddings and the final norm.
    return Models(target, only=is_outer)


class Setup:
    """Everything that a run needs before its first step. Creating it writes nothing.

    If the target is already loaded, pass the `Models` object that holds it as `models`. `audits` is
    the number of conversations to spot-check: their loss masks are compared with the prompts that
    decoding would build.
    """

    def __init__(
        self,
        options: TrainOptions,
        models: Models | None = None,
        audits: float = AUDITED_IN_TRAINING,
    ) -> None:
        """Prepare the run. The loss masks of `audits` conversations are checked (inf means all)."""
        options.check()
        self.options = options
        self.output_dir = options.output_dir if options.output_dir else Path()
        self.work_dir = self.output_dir / "training"

        if models is None:
            with stage(f"opening {options.target.base_model_path}"):
                models = open_models(options)
        self.models = models
        self.target = models.target

        # `HeadChoice` describes these attributes. Resuming a run may replace some of them.
        choice = choose_head(options, models)
        self.kind = choice.kind
        self.fields = choice.fields
        self.config = choice.config
        self.taps = choice.taps
        self.settings = choice.settings
        self.start_head = choice.start_head
        # Some models must be loaded and tested (probed) to learn whether they can verify drafts.
        # The others are known to be able to, so their weights are not loaded for this check.
        require(
            not self.target.is_probed or models.decoder.supports != "plain",
            f"{self.target.name} cannot verify drafts, so a head for it would never be used",
        )

        self.data = TrainingData(
            options.source, self.settings, self.target, len(self.taps), audits=audits
        )
        self.corpus = self.data.corpus
        self.training = self.data.training
        self.held_out = self.data.held_out
        with stage("counting tokens"):
            self.token_counts = TokenCounts.of(self.training, self.target.shape.vocab_size)
        self.vocabulary = self._choose_vocabulary(self.token_counts)

        # `features` is what training reads. It may be `online_features`, or a cache of them.
        self.online_features = self._choose_online_features()
        self.features = self._choose_features()
        runs_elsewhere = options.source.features == "server" or isinstance(
            self.online_features, ShardedFeatures
        )
        require(
            not (runs_elsewhere and self.data.corpus.has_images),
            "the data has images, which need the whole target in this process; use --features "
            "online or cached, without splitting the target among ranks",
        )
        if self.settings.on_policy and not options.plan:
            self._check_target_can_score_drafts()

    def _check_target_can_score_drafts(self) -> None:
        require(
            not self.corpus.has_images, "--on-policy trains on text alone, but the data has images"
        )
        require(
            self.models.decoder.supports == "tree",
            f"--on-policy needs a target that verifies trees, and {self.target.name} does not",
        )

    @property
    def feature_width(self) -> int:
        """The width of a token's features: one hidden state per tapped layer, plus the last."""
        return (len(self.taps) + 1) * self.target.shape.hidden_size

    @property
    def eval_levels(self) -> int:
        """The length of the chain of drafts on which the head is evaluated."""
        if self.config.levels is None:
            return PAPER_CHAIN_LEVELS
        return min(PAPER_CHAIN_LEVELS, self.config.levels)

    @cached_property
    def packing(self) -> Packing:
        """The settings for attention over texts that are packed into one row.

        `lengths` is left empty here. Each batch makes a copy that holds the lengths of the batch's
        texts. On a GPU that uses flex attention, the kernel compiles at first use.
        """
        attention = self.models.backend.new_training_attention()
        return Packing(lengths=(), attention=attention, recomputes=self.options.recompute)

    @cached_property
    def unroller(self) -> Unroller:
        device = self.models.placement.device
        return Unroller.of(self.models, self.vocabulary.ids, device, self.packing)

    @cached_property
    def batcher(self) -> Batcher:
        """A batcher for evaluation, which adds no noise and gives prompts no weight."""
        # Some heads, such as DFlash, draft only from a random sample of a sequence's positions.
        # `anchors` is the largest size of that sample, and None means every position.
        anchors = self.settings.anchors if self.kind.cls.draws_anchors else None
        return Batcher(
            self.target.shape.hidden_size,
            self.models.placement.device,
            anchors=anchors,
            skips_images=self.head_images == "skip",
        )

    @property
    def head_images(self) -> str:
        """Whether the head reads the positions of images: "keep" or "skip"."""
        if self.settings.head_images:
            return self.settings.head_images
        return "skip" if self.start_head and self.start_head.skips_images else "keep"

    def vocabulary_of(self, corpus: Corpus) -> Tensor:
        """Return the draft vocabulary that a run on `corpus` would have."""
        return self._choose_vocabulary(TokenCounts.of(corpus, self.target.shape.vocab_size)).ids

    def resume_with(self, fields: Fields, vocabulary: Tensor) -> None:
        """Replace the head's config and draft vocabulary with those from a checkpoint."""
        self.fields = fields
        self.config = self.kind.parse_config(fields, self.work_dir)
        self.vocabulary = DraftVocabulary(self.token_counts, len(vocabulary), vocabulary)

    @torch.no_grad()
    def initial_head(
        self, scale_samples: int = _STATISTICS_SAMPLES
    ) -> tuple[Head, FeatureStatistics]:
        """Return the head that training starts from, on the CPU, and its inputs' statistics.

        The statistics give the scale of the features and of the embeddings. `scale_samples` is the
        number of conversations on which they are measured.
        """
        statistics = self._measure_features(scale_samples)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(self.settings.seed, "weights"))
            head_class = self.kind.cls
            head = head_class(self.config)
            if self.kind.is_plugin:
                num_target_layers_read = len(self.taps)
                check_network(head.eval(), num_target_layers_read)
            if self.start_head:
                head.start_from(self.start_head.weights(), statistics)
            else:
                copy_layers(self.options.shape.copy_layers, head, self.target)
                head.initialize(statistics, self.models.lm_head(self.vocabulary.ids))
        return head.train(), statistics

    def save(self, folder: Path, head: Head, dtype: str, **provenance: object) -> None:
        """Write `head` as a folder that decoding can load. Its config records `provenance`."""
        # Some weights are trained as a matrix times a fixed scale. The file gets their product.
        plain_head = with_scales_folded_in(self.kind, head)
        if self.target.image_processor:
            provenance["images"] = self.head_images
        save_head(
            folder,
            self.kind,
            plain_head,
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

    def _measure_features(self, num_samples: int) -> FeatureStatistics:
        """Measure the magnitudes of the answers' features and of the embeddings."""
        samples = self.training.spaced(num_samples)
        answer_features = []
        with stage("measuring the features"):
            for sample in samples:
                features = self.features.read(sample).cpu()
                # Only answer tokens are measured. The conversation's first token is always left
                # out, because its hidden states are thousands of times larger than the others'.
                features = features[1:][sample.answered[1:]]
                # The copy lets the features of the rest of the conversation be freed.
                answer_features.append(features[:_STATISTICS_TOKENS].clone())

        tokens = torch.cat([sample.tokens[:_STATISTICS_TOKENS] for sample in samples])
        embedding_rms = self.models.embeddings()[tokens].float().square().mean().sqrt()
        return FeatureStatistics(torch.cat(answer_features), embedding_rms)

    def _choose_vocabulary(self, token_counts: TokenCounts) -> DraftVocabulary:
        kept_ids = self.start_head.vocabulary if self.start_head else None
        return DraftVocabulary(token_counts, self.config.draft_vocab_size, kept_ids)

    def _choose_online_features(self) -> OnlineFeatures:
        group_size = self.options.tensor_parallel
        if group_size == 1:
            return OnlineFeatures(self.models, self.taps, lambda: self.packing)
        return ShardedFeatures(self.models, self.taps, lambda: self.packing, group_size)

    def _choose_features(self) -> Features:
        source = self.options.source
        if self.data.has_feature_files:
            return self.data.feature_files
        if source.features == "cached":
            folder = source.feature_dir if source.feature_dir else self.work_dir / "features"
            return CachedFeatures(self.online_features, folder, self.corpus, source.feature_dtype)
        # --plan only estimates the size of a run, so it contacts no server.
        if source.features == "online" or self.options.plan:
            return self.online_features

        # For a server, `open_models` opens an `OuterTarget`, which does not load its layers. Any
        # other kind of target was loaded by the caller.
        if not isinstance(self.target, OuterTarget):
            raise EagleError(
                "--features server does not work with a target that is already loaded; "
                "call eagle.train.train() instead"
            )
        return ServedFeatures(self.target, self.taps, self.options.client, source.feature_dir)
