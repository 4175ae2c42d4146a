"""Decide which head a run trains: its kind, its config, and the defaults that depend on them."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from eagle import registry
from eagle.drafters.head import open_head, own_head
from eagle.errors import require
from eagle.heads.base import Head
from eagle.heads.config import HeadConfig
from eagle.heads.files import Fields
from eagle.heads.kind import HeadKind
from eagle.heads.storage import StoredHead
from eagle.models.loaded import Models
from eagle.options import flag
from eagle.train.copied_layers import check_copied_layers
from eagle.train.losses import find_loss, over_levels_of
from eagle.train.on_policy import check_head_can_train_on_policy
from eagle.train.options import HeadOptions, Hyperparameters, TrainOptions

# These options set the shape of a new head. It is an error to give one that the kind of head does
# not use. With --init-from, it is an error to give a value that the stored head does not have.
_SHAPE_OPTIONS = (
    "intermediate_size",
    "draft_vocab_size",
    "fc_norm",
    "norm_output",
    "num_layers",
    "block_size",
    "markov_rank",
    "gru_hidden_dim",
    "emb_dim",
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadChoice:
    """The head that the options describe. It has no weights yet."""

    kind: HeadKind
    fields: Fields
    """The contents of the head's config.json."""
    config: HeadConfig
    """The parsed form of `fields`."""
    taps: tuple[int, ...]
    """The target's layers whose inputs the head reads."""
    settings: Hyperparameters
    """The hyperparameters, with the defaults of this kind of head filled in."""
    start_head: StoredHead | None
    """The trained head that the run starts from, or None for random weights."""


def choose_head(options: TrainOptions, models: Models) -> HeadChoice:
    """Work out the head from the options, and refuse options that do not apply to it."""
    target = models.target
    start_head = _open_start_head(options.shape, models)
    if start_head is None:
        kind = HeadKind.named(options.shape.head)
        fields = _fields_of_new_head(kind, options, models)
    else:
        kind = start_head.kind
        # The method `changed_fields` applies options to the stored config. It is given only those
        # options that it has a parameter for.
        changes = registry.options_accepted_by(kind.cls.changed_fields, vars(options.shape))
        fields = kind.cls.changed_fields(start_head.fields, **changes)

    config = kind.parse_config(fields, target.name)
    require(
        not config.soft_cap,
        "this head cannot be trained, because training does not apply its final_logit_softcapping",
    )
    taps = config.taps_in(target.shape)

    empty_head = kind.empty(config)
    if options.shape.copy_layers:
        check_copied_layers(options.shape.copy_layers, empty_head, target)
    _check_loss(options.training)
    if options.training.on_policy:
        check_head_can_train_on_policy(empty_head, kind.name)
    settings = _with_defaults_of(empty_head, options)
    _check_settings(settings, options.training, empty_head, kind.name)
    return HeadChoice(kind, fields, config, taps, settings, start_head)


def _open_start_head(options: HeadOptions, models: Models) -> StoredHead | None:
    """Open the trained head that the run starts from, or return None if there is none.

    --init-from names that head. Without --init-from, --head mtp starts from the MTP head in the
    target's checkpoint, if there is one.
    """
    name = options.init_from
    if not name and HeadKind.named(options.head).cls.ships_with_targets:
        name = own_head(models.target)
    if not name:
        return None

    head = open_head(models, name, options.taps, options.head)
    default_kind = HeadOptions.head  # Leaving --head at its default does not count as a request.
    asks_for_another_kind = options.head not in (default_kind, head.kind.name)
    if asks_for_another_kind and not head.kind.is_plugin:
        message = "--head %s has no effect, because %s is a head of the kind %s"
        _log.warning(message, options.head, name, head.kind.name)

    for option in _SHAPE_OPTIONS:
        requested = getattr(options, option)
        stored = getattr(head.config, option, None)
        require(
            not requested or requested == stored,
            f"{name} has {option} {stored}, which training keeps; leave out {flag(option)}",
        )
    head.require_embeddings(models.embeddings)
    return head


def _fields_of_new_head(kind: HeadKind, options: TrainOptions, models: Models) -> Fields:
    """Return the contents of a new head's config.json.

    The head's class is passed only those options that its `new_fields` has a parameter for.
    """
    # Two hyperparameters also affect the shape of some heads.
    available = vars(options.shape) | {
        "unroll": options.training.unroll,
        "confidence_weight": options.training.confidence_weight,
    }
    accepted = registry.options_accepted_by(kind.cls.new_fields, available)
    for option in (*_SHAPE_OPTIONS, "taps"):
        require(
            option in accepted or not available[option],
            f"{flag(option)} does not apply to --head {options.shape.head}",
        )
    return kind.new_fields(models.target.shape, **accepted)


def _with_defaults_of(head: Head, options: TrainOptions) -> Hyperparameters:
    """Fill in the hyperparameters whose values depend on the kind of head or on the target."""
    settings = options.training
    if head.config.levels:  # A head with a fixed number of levels trains all of them.
        settings = replace(settings, unroll=head.config.levels)
    if head.output_layers() and head.always_trains_output_layers:
        settings = replace(settings, train_lm_head=True)
    if settings.feature_weight is None:
        settings = replace(settings, feature_weight=head.feature_weight or 0.0)
    if settings.confidence_weight is None:
        settings = replace(settings, confidence_weight=1.0)
    if settings.base_loss_span is None and "base_loss_span" in _options_of(head, settings):
        # A trained head's correction would decay if the loss began without it.
        settings = replace(settings, base_loss_span=0.0 if options.shape.init_from else 0.5)
    if settings.eval_text is None:
        settings = replace(settings, eval_text="decoded" if options.runs_target else "stored")
    return settings


def _check_loss(settings: Hyperparameters) -> None:
    """Refuse a broken plug-in loss, or options that the loss rules out, before the data is read."""
    loss = find_loss(settings.loss)
    if over_levels_of(loss):
        require(
            not (settings.on_policy or settings.tv_weight or settings.level_weights == "d-pace"),
            f"--loss {settings.loss} weighs the levels of a draft by itself, so it rules out "
            "--on-policy, --tv-weight and --level-weights d-pace",
        )


def _check_settings(
    settings: Hyperparameters, requested: Hyperparameters, head: Head, kind_name: str
) -> None:
    """Refuse options that ask for a loss term or an output layer that the head does not have.

    `requested` holds the user's own values, and `settings` has the defaults filled in.
    """
    require(
        settings.feature_weight or settings.token_weight or settings.tv_weight,
        "--feature-weight, --token-weight and --tv-weight are all 0, so nothing is learnt",
    )

    # A head's output can predict the target's feature only if it has the same width. That always
    # holds for a head without output layers, because it feeds the target's output layer.
    has_targets_width = all(
        layer.in_features == head.config.target_hidden_size for layer in head.output_layers()
    )
    # A kind of head sets `feature_weight` to None if its output is not meant as such a prediction.
    predicts_feature = head.feature_weight is not None and has_targets_width
    require(
        predicts_feature or not settings.feature_weight,
        f"--head {kind_name} does not predict the target's feature, so it has no --feature-weight",
    )
    require(
        head.output_layers() or not requested.train_lm_head,
        f"--head {kind_name} uses the target's output layer, so it has no --train-lm-head",
    )

    options_of_head = _options_of(head, settings)
    require(
        "confidence_weight" in options_of_head or not requested.confidence_weight,
        f"--head {kind_name} has no confidence, so it has no --confidence-weight",
    )
    require(
        "base_loss_span" in options_of_head or not requested.base_loss_span,
        f"--head {kind_name} has no loss on uncorrected logits, so it has no --base-loss-span",
    )


def _options_of(head: Head, settings: Hyperparameters) -> dict[str, Any]:
    """Return the hyperparameters for which the head's `begin_training` has a parameter."""
    return registry.options_accepted_by(head.begin_training, vars(settings))
