"""The interface of a head. One class holds a kind's config, training unroll and drafter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from dataclasses import fields as dataclass_fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from eagle.backends.cuda.flash import Causal, torch_causal
from eagle.core.drafter import Drafter, Drafting, Guess
from eagle.core.pages import ModelPages
from eagle.errors import EagleError, require
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.nn.architecture import Architecture
from eagle.nn.cache import Attention, CachedAttention
from eagle.nn.packing import Packing
from eagle.nn.weights import stored_tensors

Fields = dict[str, Any]  # The contents of a config.json.
Tensors = dict[str, Tensor]
Layer = Callable[[Tensor], Tensor]
EMBEDDINGS = "embed_tokens.weight"  # A head's file may hold embeddings to use for the target's.
OFFSETS = "d2t"  # A target id is the draft id + d2t[draft id].
MEMBERS = "t2d"  # It marks the target ids that are in the draft vocabulary.
OWN_KEY = "eagle_tree"  # The key that this project adds to a head's config.json.


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The sizes of a head. A subclass may add fields, which config.json then stores too."""

    vocab_size: int
    target_hidden_size: int
    draft_vocab_size: int
    levels: int | None = None  # It can draft no more levels than this. None is no limit.

    @property
    def embedding_size(self) -> int:
        return self.target_hidden_size

    @property
    def rope_parameters(self) -> dict[str, Any] | None:
        return None

    @property
    def soft_cap(self) -> float:
        """The logits are squashed to within this by a tanh. 0 leaves them as they are."""
        return 0.0

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        """Return the target's layers whose inputs the head reads, beside the last state."""
        return ()


class HeadFiles(NamedTuple):
    """What a head's folder holds, with the weights under our module's names."""

    config: Any
    fields: Fields
    weights: Tensors
    vocabulary: Tensor | None  # The target id of each logit, ascending. None is every token.


class Level(NamedTuple):
    """One level of the drafts that a training step makes, for the n tokens that it trains on."""

    number: int  # Levels count from 0.
    state: Tensor  # [n, width] The head's readout.
    tokens: Tensor  # [n] The token that the head read last.
    next_features: Tensor  # [n, hidden] The target's last hidden state after that token.
    mask: Tensor  # [n] It marks the tokens that a draft has reached at this level.
    # [n] The chance that a sampled draft is accepted. It needs `Head.reads_acceptance`.
    acceptance: Tensor | None


class Head(nn.Module, ABC):
    """A head reads the target's features at position t and token t + 1, and guesses token t + 2.

    Tensors are [rows, tokens, width]. The features are the inputs of the tapped layers and then
    the last hidden state after the final norm, side by side. The head's readout goes through an
    output layer, which is the target's unless `output_layers` returns one.
    """

    Config: ClassVar[type[HeadConfig]] = HeadConfig
    drafter_name: ClassVar[str] = "head"  # The value of --drafter that names it.
    # The default weight of the loss on the target's next feature. None rules that loss out.
    feature_weight: ClassVar[float | None] = 0.0
    always_trains_output_layers: ClassVar[bool] = True  # If not, --train-lm-head decides.
    # Its nn.Linear layers are only ever called, so a CPU may replace them with packed kernels.
    packs_linear_layers: ClassVar[bool] = False
    capturable: ClassVar[bool] = False  # `start_drafting` returns a `StaticDrafting`.
    joins: ClassVar[bool] = False  # Its `Drafting` defines `join`, as every static one does.
    ships_with_targets: ClassVar[bool] = False  # Training starts from the target's own, if any.
    draws_anchors: ClassVar[bool] = False  # Training drafts only from --anchors random tokens.
    # Drafting chooses its candidates before it adds the bias, so training also scores without it.
    ranks_without_bias: ClassVar[bool] = False
    reads_acceptance = False  # Its `terms` need `Level.acceptance`.

    if TYPE_CHECKING:
        config: Any

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config

    # The network.

    def project(self, features: Tensor) -> Tensor:
        """Turn the target's features into the head's state."""
        return features

    def output_layers(self) -> list[nn.Linear]:
        """Return one layer for all levels, or one for each level. They must have no bias."""
        return []

    def bias_weight(self) -> Tensor | None:
        """Return a matrix [draft vocab, n] that adds logits from a readout's last n numbers."""
        return None

    def read_embeddings(self, embed: Layer) -> None:
        """Look up the target's embeddings of any tokens that the head adds to its input."""

    @abstractmethod
    def unroll(
        self,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal = torch_causal,
    ) -> Iterator[Tensor]:
        """Yield each level's readout for every column of a text, as decoding would compute it.

        Column t holds feature t, and token t + 1 with its embedding. At level k it continues the
        draft that began at column t - k, so the first k columns of that level are not used.
        """

    def unroll_from(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Do what `unroll` does, for at least the drafts that begin at `starts` [rows, columns].

        `starts` is on the CPU. In training there is one row, in which several texts lie end to end,
        and `causal` is their `Packing`. By default, `unroll` gets each text by itself.
        """
        packing = Packing.of(causal, tokens)
        inputs = (
            each.flatten(0, 1).split(packing.lengths) for each in (tokens, embeddings, features)
        )
        texts = [
            self.unroll(
                ids[None], read[None], own[None], levels, replace(packing, lengths=[len(ids)])
            )
            for ids, read, own in zip(*inputs, strict=True)
        ]
        for parts in zip(*texts, strict=True):
            yield torch.cat(parts, 1)[0].unflatten(0, tokens.shape)

    def terms(self, level: "Level") -> Tensors:
        """Return further losses of one level by their names, with a value for each token.

        They are weighted along the levels as the token loss is, and logged.
        """
        return {}

    @abstractmethod
    def start_drafting(self, drafter: "HeadDrafter", rows: int, capacity: int) -> Drafting:
        """Begin a batch, as `Drafter.start` does."""

    # The start of training.

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return a factor for some layers' weights, so that the optimizer sees unit scales."""
        return {}

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        """Return the factor [hidden] that takes a readout to the scale of the target's state."""
        return torch.ones(self.config.target_hidden_size)

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Fit new random weights to the features. The output layers start as the target's."""
        for path, factor in self.weight_scales(statistics).items():
            self.get_parameter(f"{path}.weight").mul_(factor)
        for layer in self.output_layers():
            if layer.weight.shape == target_lm_head.shape:
                layer.weight.copy_(target_lm_head).mul_(self.readout_scale(statistics))

    def begin_training(self) -> None:
        """An override may take any option of `eagle train` that is a hyperparameter."""

    def start_from(self, weights: Tensors, statistics: FeatureStatistics) -> None:
        """Take the weights of a stored head, whose config `changed_fields` may have changed."""
        for name, tensor in stored_tensors(self).items():
            tensor.copy_(weights[name])

    # The config and the files.

    @classmethod
    def new_fields(cls, target: Architecture, *, draft_vocab_size: int | None = None) -> Fields:
        """Return the config.json of a new head for `target`.

        An override may take any head option of `eagle train` as a keyword, and `unroll`.
        """
        config = cls.Config(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=checked_draft_vocab_size(target, draft_vocab_size),
        )
        return asdict(config)

    @classmethod
    def changed_fields(cls, fields: Fields) -> Fields:
        """Return the config.json to fine-tune a stored head with. It may take head options too."""
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> HeadConfig:
        """Read a config.json in our layout. `source` names it in errors."""
        names = {each.name for each in dataclass_fields(cls.Config)}
        try:
            return cls.Config(**{name: fields[name] for name in names & fields.keys()})
        except TypeError as error:
            raise EagleError(f"{source} is not a config of {cls.__name__}: {error}") from None

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Return the tensors to store, under their names in the file."""
        is_reduced = config.draft_vocab_size < config.vocab_size
        return weights | ({OFFSETS: as_offsets(vocabulary)} if is_reduced else {})


class AnchoredHead(Head):
    """A head that defines `unroll_from`, and so reads all the texts of a batch at once."""

    def unroll(
        self,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal = torch_causal,
    ) -> Iterator[Tensor]:
        starts = torch.ones_like(tokens, dtype=torch.bool, device="cpu")
        return self.unroll_from(starts, tokens, embeddings, features, levels, causal)


@dataclass(eq=False)
class HeadDrafter(Drafter):
    """A loaded head, with the embeddings before it and the output layers after it."""

    head: Head
    embed: Layer
    output_layers: Sequence[Layer]
    ids: Tensor | None  # The target id of each logit. None is every token.
    like: Tensor  # It has the device and the type that the head runs in.
    taps: Sequence[int] = ()
    attention: Attention = CachedAttention
    # A head's distribution has a heavier tail than the target's. With the full noise, it would
    # pick tokens from that tail too often.
    noise_share: float = 0.75
    pages: ModelPages = field(default_factory=ModelPages)

    def __post_init__(self) -> None:
        self.vocabulary = None if self.ids is None else frozenset(self.ids.tolist())
        self.capturable, self.joins = self.head.capturable, self.head.capturable or self.head.joins

    def start(self, rows: int, capacity: int) -> Drafting:
        return self.head.start_drafting(self, rows, capacity)

    def guess(self, readout: Tensor, level: int = 0) -> Guess:
        logits = capped(of_level(self.output_layers, level)(readout), self.head.config.soft_cap)
        return Guess(logits.log_softmax(-1, dtype=torch.float32), self.ids)


def spread(readouts: Tensor, columns: Tensor, tokens: Tensor, level: int) -> Tensor:
    """Put one level's readouts [n, width] at their `columns` of the flattened `tokens`."""
    everywhere = readouts.new_zeros(tokens.numel() + level, readouts.shape[1])
    return everywhere.index_copy(0, columns, readouts)[: tokens.numel()].unflatten(0, tokens.shape)


def capped(logits: Tensor, cap: float) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def of_level(layers: Sequence[Any] | nn.ModuleList | Tensor, level: int) -> Any:
    """Return a level's layer. The last of `layers` serves all the deeper levels."""
    return layers[min(level, len(layers) - 1)]


def as_offsets(vocabulary: Tensor) -> Tensor:
    return vocabulary - torch.arange(len(vocabulary))


def vocabulary_maps(vocabulary: Tensor, vocab_size: int) -> Tensors:
    """Return d2t and t2d. A whole vocabulary has neither, because vLLM would refuse them."""
    if len(vocabulary) == vocab_size:
        return {}
    members = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, vocabulary, True)
    return {MEMBERS: members, OFFSETS: as_offsets(vocabulary)}


def checked_taps(taps: Sequence[int], layers: int | None) -> tuple[int, ...]:
    """`layers` is the number of the target's layers, if that is known."""
    last = "on" if layers is None else f"to {layers - 1}"
    require(
        all(a < b for a, b in pairwise([-1, *taps, layers or math.inf])),
        f"the taps {list(taps)} must be ascending layers from 0 {last}; give --taps",
    )
    return tuple(taps)


def checked_draft_vocab_size(target: Architecture, asked: int | None) -> int:
    require(
        (asked or 0) <= target.vocab_size,
        f"--draft-vocab-size is more than the target's {target.vocab_size} tokens",
    )
    return asked or target.vocab_size


def positive_integer(fields: Fields, key: str, source: object) -> int:
    value = fields.get(key)
    if type(value) is not int or value < 1:
        raise EagleError(f"{source}: {key} must be a positive integer")
    return value
