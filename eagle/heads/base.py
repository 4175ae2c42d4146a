"""The interface of a head, which training and decoding both call.

Every kind of head derives from `Head`. Training passes each `Level` of the drafts to `Head.terms`,
so that a head can add its own losses. In decoding, a `HeadDrafter` connects the head to the
embeddings and the output layer.

Three terms recur here, and `Head` explains them in full. A *tap* is a layer of the target whose
input the head reads. A *column* is one position of the text. A *readout* is the vector that the
head passes to an output layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from eagle.core.drafter import Drafter, Drafting, Guess
from eagle.core.pages import ModelPages
from eagle.errors import EagleError
from eagle.heads.config import HeadConfig, checked_draft_vocab_size
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import OFFSETS, Fields, Tensors, as_offsets
from eagle.heads.validation import checked_values
from eagle.nn.architecture import Architecture
from eagle.nn.cache import Attention, CachedAttention, KVCache
from eagle.nn.layer import Attend
from eagle.nn.packing import Causal, Packing, torch_causal
from eagle.nn.weights import stored_tensors

Layer = Callable[[Tensor], Tensor]
"""A function of one tensor, such as an embedding lookup or an output layer."""


class Level(NamedTuple):
    """One level of the drafts that a training step has made, as `Head.terms` sees it.

    All the tensors have one entry for each of the same columns (positions) of the training text.
    """

    number: int
    """The depth of this level. Level 0 guesses the token that follows the root."""
    state: Tensor
    """The readout [columns, width] that `Head.unroll` yielded for this level. It has a gradient."""
    tokens: Tensor
    """The token [columns] that the head read last. The readout guesses the token after it."""
    next_features: Tensor
    """The target's last hidden state [columns, hidden] at `tokens`.

    It predicts the token after `tokens`, just as the readout in `state` does.
    """
    mask: Tensor
    """Booleans [columns] that are true where an entry counts in the loss. Others are ignored."""
    acceptance: Tensor | None
    """The chance [columns] that the target would accept a token sampled from the head's guess.

    That is 1 minus the total variation distance between their distributions. It is None unless
    the head or the loss sets `reads_acceptance`.
    """


class LevelInputs(NamedTuple):
    """What the drafts of a training batch read at one level, each at the column it has reached."""

    tokens: Tensor
    """The token ids `[rows, columns]`."""
    embeddings: Tensor
    """Their embeddings `[rows, columns, embedding_size]`."""


class Head(nn.Module, ABC):
    """A network that drafts tokens from the target's features.

    **What a head reads.** The *features* of a token are the target's hidden states at that token,
    side by side: one for each tap in `config.taps_in(target)`, and then the last hidden state
    after the final norm. Their width is `(taps + 1) * config.target_hidden_size`. The target has
    already chosen token t + 1 from the features of token t, so a head reads the two as a pair,
    which is called a *column*:

    | Column | `features` | `tokens` and `embeddings` | The head guesses |
    |---|---|---|---|
    | t | the features of token t | token t + 1 | token t + 2 |

    That is level 0 of a draft, and token t + 1 is the root of the draft's tree. The target has
    not run any later token. So each deeper level reads one more token, but no more features.

    **What a head returns.** The head's result at a node is a vector, called its *readout*. An
    output layer turns the readout into logits. By default that is the target's output layer, which
    reads `config.target_hidden_size` numbers. Override `output_layers` to give the head a separate
    output layer.

    **What a subclass defines.** Only these three methods are required.

    - `__init__(config)` builds the layers. When a stored head is loaded, it runs on the meta
      device, and the parameters and buffers are then filled from the file. So keep every tensor
      in a parameter or a buffer.
    - `unroll` computes the readouts of all the drafts along a known text, for training.
    - `start_drafting` returns a `Drafting`, which computes the same readouts node by node.

    The example below is a complete head. `eagle.testing.check_plugin(head=ResidualHead)` checks
    that its training pass and its drafting agree.

    ```python
    import torch
    from torch import nn

    from eagle.drafters import Drafting
    from eagle.heads import Head


    class ResidualHead(Head):
        def __init__(self, config):
            super().__init__(config)
            hidden = config.target_hidden_size
            self.mix = nn.Linear(2 * hidden, hidden)

        def step(self, state, embeddings):
            return state + self.mix(torch.cat([state, embeddings], -1))

        def unroll(self, tokens, embeddings, features, levels, causal=None):
            state = features
            for _ in range(levels):
                state = self.step(state, embeddings)
                yield state
                state = state.roll(1, dims=1)  # Each draft goes on in the next column.

        def start_drafting(self, drafter, rows, capacity):
            return ResidualDrafting(self, drafter)


    class ResidualDrafting(Drafting):
        def __init__(self, head, drafter):
            self.head = head
            self.drafter = drafter

        def advance(self, committed):
            rows = list(range(len(committed.counts)))
            last = [count - 1 for count in committed.counts]
            features = committed.features[rows, last][:, None]  # [rows, 1, hidden]
            roots = committed.next_tokens[rows, last][:, None]  # [rows, 1]
            self.states = self.head.step(features, self.drafter.embed(roots))

        def guess(self):
            return self.drafter.guess(self.states)

        def descend(self, parents, tokens):
            parent_states = self.states.take_along_dim(parents[..., None], dim=1)
            self.states = self.head.step(parent_states, self.drafter.embed(tokens))

        def keep_rows(self, rows):
            self.states = self.states[list(rows)]
    ```
    """

    Config: ClassVar[type[HeadConfig]] = HeadConfig
    """The class of `self.config`. Derive from the base class's `Config` to add fields or taps."""
    drafter_name: ClassVar[str] = "head"
    """The value of `--drafter` that selects this kind of head. `--drafter head` accepts any."""

    feature_weight: ClassVar[float | None] = 0.0
    """The default of `--feature-weight`, which weighs the loss on the target's next feature.

    Set it to None if the readout is not a prediction of the target's feature. Training then refuses
    `--feature-weight`.
    """
    always_trains_output_layers: ClassVar[bool] = True
    """Whether the layers of `output_layers` are trained even without `--train-lm-head`."""
    ships_with_targets: ClassVar[bool] = False
    """Whether training starts from the MTP head in the target's checkpoint, if that has one."""
    draws_anchors: ClassVar[bool] = False
    """Whether training drafts only from `--anchors` random columns, and not from every column."""
    reads_prompt_embeddings: ClassVar[bool] = True
    """Whether the head reads the embeddings of a prompt's tokens, and not only their features."""
    ranks_without_bias: ClassVar[bool] = False
    """Whether drafting picks its candidate tokens by the output layer's logits alone.

    This concerns a head that adds a bias to those logits (see `bias_weight`), for example one that
    depends on the previous token. If true, training adds a second token loss, without the bias.
    """
    reads_acceptance = False
    """Whether `terms` needs `Level.acceptance`. Training computes that only on request."""

    joins: ClassVar[bool] = False
    """Whether the head's `Drafting` defines `join`, so that requests can join a running batch."""
    capturable: ClassVar[bool] = False
    """Whether `start_drafting` returns a `StaticDrafting`, which a CUDA graph can replay."""
    packs_linear_layers: ClassVar[bool] = False
    """Whether loading may replace the head's `nn.Linear` layers with faster, packed layers.

    Set it only if drafting calls those layers and never reads their `weight`.
    """

    compiles_levels: ClassVar[bool] = False
    """Whether a CPU may trace `run_level` once, and then draft with the compiled trace.

    That is faster, but the head's Python code then does not run while it drafts. So a subclass does
    not inherit this attribute, and must set it again. It also needs `packs_linear_layers`.
    """
    reads_tokens: ClassVar[bool] = True
    """Whether a level depends on its tokens. If not, one guess serves all the nodes of a level."""

    if TYPE_CHECKING:
        config: Any

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config

    # The two methods that every head defines.

    @abstractmethod
    def unroll(
        self,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal = torch_causal,
    ) -> Iterator[Tensor]:
        """Yield the readouts of all the drafts along a known text, one level at a time.

        A draft begins at every column. In place of its own guesses, it reads the text's tokens,
        so it moves one column to the right with each level. Each row is one text without padding.
        The embeddings are the target's.

        | Argument | Shape | Column t holds |
        |---|---|---|
        | `tokens` | `[rows, columns]` | the id of token t + 1 |
        | `embeddings` | `[rows, columns, config.embedding_size]` | that token's embedding |
        | `features` | `[rows, columns, (taps + 1) * hidden]` | the features of token t |

        Yield exactly `levels` tensors of the shape `[rows, columns, width]`, where `width` is what
        the output layer reads. At every level, column t is trained to guess token t + 2.

        At level k, column t continues the draft that began at column t - k. It may therefore
        depend on `tokens` and `embeddings` up to column t, but on `features` only up to column
        t - k, since decoding would have no later features. The first k columns of level k belong to
        no draft. They are ignored, but must be finite.

        A head with attention may call `causal(query, key, value)`, in which each column sees
        itself and the columns before it. Other heads ignore that argument.
        """

    @abstractmethod
    def start_drafting(self, drafter: "HeadDrafter", rows: int, capacity: int) -> Drafting:
        """Return the `eagle.drafters.Drafting` that drafts with this head for one batch.

        The batch starts with `rows` requests. No row needs more than `capacity` slots for its
        text and one tree. Several batches may share the head, so keep their state in the
        `Drafting`. The engine calls these methods of the `Drafting`:

        - `advance(committed)` gets new columns: first for the prompt, and later for the accepted
          tokens. `committed.features` `[rows, columns, width]` and `committed.next_tokens`
          `[rows, columns]` are aligned as `features` and `tokens` are in `unroll`. Row r has
          `committed.counts[r]` columns, and then padding. Drop the previous tree, and compute level
          0 at each row's last column. The frontier, which is the deepest level of the tree, is then
          the root alone.
        - `guess()` returns `drafter.guess(readout, level)`, where `readout`
          `[rows, nodes, width]` has an entry for each node of the frontier.
        - `descend(parents, tokens)` moves the frontier one level down. Both arguments are
          `[rows, nodes]`. New node i holds the token `tokens[r, i]`, and is a child of node
          `parents[r, i]` of the old frontier. `drafter.embed(tokens)` gives the embeddings.
        - `keep_rows(rows)` keeps only the listed rows, in that order, between two rounds.
        - `join(other)` appends another batch's rows. It is needed only if the head sets `joins`.

        After k calls of `descend`, a node's readout must equal what `unroll` yields at level k
        for a text that continues along the path to that node.
        """

    # The optional parts of the network.

    def project(self, features: Tensor) -> Tensor:
        """Turn features `[..., (taps + 1) * hidden]` into the state that level 0 starts from.

        The features hold one hidden state for each tap, and then the target's last hidden state.
        `StepHead` and the EAGLE heads call this method. By default it returns `features` unchanged.
        """
        return features

    def run_level(
        self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int, attend: Attend
    ) -> Tensor:
        """Return the new state of nodes that hold `tokens`, given their parents' `state`.

        Only a head that sets `compiles_levels` needs this method and `level_readout`. `StepHead`
        and the EAGLE heads define both in terms of their `forward` and `readout`.
        """
        raise NotImplementedError

    def level_readout(self, state: Tensor, level: int) -> Tensor:
        """Turn the result of `run_level` into the input of that level's output layer."""
        raise NotImplementedError

    def output_layers(self) -> list[nn.Linear]:
        """Return the head's own output layers, or an empty list to use the target's.

        Return one layer for all the levels, or one for each level. Each layer must have
        `config.draft_vocab_size` outputs and no bias.
        """
        return []

    def bias_weight(self) -> Tensor | None:
        """Return a matrix `[draft_vocab_size, rank]` that adds a second term to the logits.

        With such a matrix, the readout has two parts: the input of the output layer, and then
        `rank` extra numbers. Training multiplies the extra numbers by the matrix, and adds the
        product to the output layer's logits. The head's `Drafting` must add the same term itself.
        By default there is no such matrix.
        """
        return None

    def read_embeddings(self, embed: Layer) -> None:
        """Look up the embeddings of tokens that the head adds to its input, such as a mask token.

        This hook runs before training or drafting, and again after each update of the target's
        weights. `embed` maps ids to the target's embeddings.
        """

    # The optional parts of training.

    def unroll_from(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Do what `unroll` does for a whole training batch. This is the method that training calls.

        A training batch is one row, with several texts end to end. `causal` keeps attention within
        each text. `starts` is a boolean mask on the CPU, with the shape of `tokens`: `[1, columns]`
        in training. The loss reads only the drafts that begin at a column where `starts` is true.

        By default, `unroll` is called on each text by itself. An override can be faster, by
        running all the texts at once and skipping the drafts that nothing reads.
        """
        packing = Packing.of(causal, tokens)
        texts = zip(
            tokens.flatten(0, 1).split(packing.lengths),
            embeddings.flatten(0, 1).split(packing.lengths),
            features.flatten(0, 1).split(packing.lengths),
            strict=True,
        )

        unrolled_texts = []
        for text_tokens, text_embeddings, text_features in texts:
            text_attention = replace(packing, lengths=[len(text_tokens)])
            unrolled = self.unroll(
                text_tokens[None],
                text_embeddings[None],
                text_features[None],
                levels,
                text_attention,
            )
            unrolled_texts.append(unrolled)

        for readouts_by_text in zip(*unrolled_texts, strict=True):
            end_to_end = torch.cat(readouts_by_text, 1)[0]
            yield end_to_end.unflatten(0, tokens.shape)

    def terms(self, level: Level) -> Tensors:
        """Return the head's extra loss terms at this level, as a dict from a name to a tensor.

        Each tensor is `[columns]`, with one loss for each column. Training adds every term to the
        loss, and logs it as `NAME_loss`. The levels are weighted as they are in the token loss. If
        a term needs a coefficient, multiply it in before you return the term.
        """
        return {}

    def bias_loss_weights(self, progress: float) -> tuple[float, float]:
        """Return the weights of the token loss on the logits with their bias, and without it.

        This concerns a head that has a `bias_weight`. `progress` runs from 0 to 1 over a training
        run. By default, the loss without the bias counts only if `ranks_without_bias` is set.
        """
        return 1.0, float(self.ranks_without_bias)

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return a scale factor for each layer whose inputs or outputs are far from magnitude 1.

        Each key is a layer's attribute path in the head, such as `"fc"`. Its factor must broadcast
        to that layer's `weight`. New weights are multiplied by the factor, and the optimizer
        trains the weight divided by it. One learning rate then suits every channel.
        """
        return {}

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        """Return the factor `[hidden]` that rescales a readout to the target's last hidden state.

        The feature loss applies this factor to the readout. A head's new output layer starts as a
        copy of the target's, multiplied by this factor.
        """
        return torch.ones(self.config.target_hidden_size)

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Adjust the random weights of a new head in place, before its first training step.

        `target_lm_head` `[draft_vocab_size, hidden]` is the target's output matrix. By default, the
        weights are multiplied by `weight_scales`. Each output layer that has the shape of
        `target_lm_head` is set to `target_lm_head * readout_scale`. Gradients are off in this call.
        """
        for path, factor in self.weight_scales(statistics).items():
            self.get_parameter(f"{path}.weight").mul_(factor)

        for layer in self.output_layers():
            if layer.weight.shape == target_lm_head.shape:
                layer.weight.copy_(target_lm_head)
                layer.weight.mul_(self.readout_scale(statistics))

    def start_from(self, weights: Tensors, statistics: FeatureStatistics) -> None:
        """Copy in the `weights` of a stored head. Fine-tuning calls this in place of `initialize`.

        Override this method if `changed_fields` adds or removes any of the head's tensors.
        """
        for name, tensor in stored_tensors(self).items():
            tensor.copy_(weights[name])

    @property
    def can_unroll_along(self) -> bool:
        """Whether `PackedHead.unroll_along` is the head's training pass, as --on-policy needs."""
        return False

    def begin_training(self) -> None:
        """Prepare for training, for example by freezing some parameters.

        An override may add a keyword parameter for any hyperparameter of `eagle train`, such as
        `confidence_weight`. Training passes in the value of each.
        """

    # The config and the files. If all of a head's options are fields of its `Config`, it need not
    # override the methods below.

    @classmethod
    def new_fields(cls, target: Architecture, *, draft_vocab_size: int | None = None) -> Fields:
        """Return the contents of config.json for a new head that will draft for `target`.

        An override may add keyword parameters that are named after head options of `eagle train`,
        such as `num_layers` or `unroll`. Training passes in the value of each.
        """
        config = cls.Config(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=checked_draft_vocab_size(target, draft_vocab_size),
        )
        return asdict(config)

    @classmethod
    def changed_fields(cls, fields: Fields) -> Fields:
        """Return the config.json with which to fine-tune a stored head, given its stored `fields`.

        An override may add keyword parameters for head options, as in `new_fields`.
        """
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> HeadConfig:
        """Check the contents of a config.json, and return them as the head's `Config`.

        A mistake raises an `EagleError`, which names the file as `source`.
        """
        values = checked_values(cls.Config, fields, source)
        try:
            return cls.Config(**values)
        except TypeError as error:
            raise EagleError(f"{source} is not a config of {cls.__name__}: {error}") from None

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Return the tensors to write to model.safetensors, under their names in that file.

        `weights` is keyed by the tensors' names in the head's `nn.Module`. `vocabulary` holds the
        target id of each logit.
        """
        tensors = dict(weights)
        if config.draft_vocab_size < config.vocab_size:
            tensors[OFFSETS] = as_offsets(vocabulary)
        return tensors


class PackedHead(Head):
    """A head that trains on all the texts of a batch at once, packed end to end in one row.

    A subclass defines `unroll_along`, which takes such a row. It need not define `unroll`.
    """

    @property
    def can_unroll_along(self) -> bool:
        # A subclass that overrides one of these methods no longer trains through `unroll_along`.
        methods = ("unroll", "unroll_from")
        return all(getattr(type(self), name) is getattr(PackedHead, name) for name in methods)

    @abstractmethod
    def unroll_along(
        self,
        starts: Tensor,
        inputs_of: Callable[[int], LevelInputs],
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Do what `unroll_from` does, for drafts that read `inputs_of(level)` at each level.

        Level 0 always reads the text. In on-policy training, a deeper level reads the tokens that
        the head has chosen. So a level's inputs exist only once the level above has been yielded.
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
        """Call `unroll_along` with drafts that read the text's tokens at every level."""
        text = LevelInputs(tokens, embeddings)
        return self.unroll_along(starts, lambda level: text, features, levels, causal)

    def unroll(
        self,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal = torch_causal,
    ) -> Iterator[Tensor]:
        """Call `unroll_from` with a draft beginning at every column."""
        starts = torch.ones_like(tokens, dtype=torch.bool, device="cpu")
        return self.unroll_from(starts, tokens, embeddings, features, levels, causal)


@dataclass(eq=False)
class HeadDrafter(Drafter):
    """A loaded head, together with the embeddings before it and the output layers after it.

    `Head.start_drafting` is given this object. A head's `Drafting` calls `embed` to read tokens,
    and `guess` to turn readouts into its result.
    """

    head: Head
    """The network, with its weights loaded and frozen."""
    embed: Layer
    """Maps token ids `[...]` to the embeddings `[..., embedding_size]` that the head reads."""
    output_layers: Sequence[Layer]
    """The layers that turn a readout into logits. A head that has none uses the target's."""
    ids: Tensor | None
    """The target's token id for each logit, or None if the logits cover the whole vocabulary."""
    like: Tensor
    """An empty tensor that only carries the head's device and dtype, as for `like.new_zeros`."""
    taps: Sequence[int] = ()
    """The target's layers whose input states the head reads."""
    attention: Attention = CachedAttention
    """The implementation of attention over a key-value cache, for the built-in heads."""
    noise_share: float = 0.75
    """The share of the target's Gumbel noise that is added to the head's logits to rank drafts.

    The target samples by adding that noise to its own logits. A head's distribution has a heavier
    tail than the target's. With the full noise, the head would pick from that tail too often.
    """
    pages: ModelPages = field(default_factory=ModelPages)
    """The memory from which a built-in head's key-value cache takes its pages."""
    start_compiled: Callable[[int], Drafting] | None = None
    """If the head's levels are compiled, this starts a batch of some rows that runs them."""
    follower: object = None
    """The object that renews what the head took from its target, after that has been updated."""

    def __post_init__(self) -> None:
        draft_token_ids = self.ids
        self.vocabulary = None if draft_token_ids is None else frozenset(draft_token_ids.tolist())
        self.capturable = self.head.capturable
        # `joins` says that new requests can join a running batch. A head that a CUDA graph can
        # capture always allows that, because its `StaticDrafting` must define `join`.
        self.joins = self.head.joins or self.head.capturable

    def start(self, rows: int, capacity: int) -> Drafting:
        """Begin a batch, by calling the head's `start_drafting` unless its levels are compiled."""
        if self.start_compiled:
            return self.start_compiled(rows)
        return self.head.start_drafting(self, rows, capacity)

    def new_cache(self, rows: int) -> KVCache:
        """Return an empty key-value cache, for a built-in head whose config has a `shape`."""
        dtype_and_device = self.like
        store = self.pages.store()
        return KVCache(self.head.config.shape, rows, store, dtype_and_device, self.attention)

    def guess(self, readout: Tensor, level: int = 0) -> Guess:
        """Turn the frontier's readouts `[rows, nodes, width]` into the result of `Drafting.guess`.

        This applies the output layer, any soft cap and the softmax. `level` is the frontier's
        depth, which matters only if the head has an output layer for each level.
        """
        output_layer = of_level(self.output_layers, level)
        logits = soft_capped(output_layer(readout), self.head.config.soft_cap)
        token_id_of_each_logit = self.ids
        return Guess(logits.log_softmax(-1, dtype=torch.float32), token_id_of_each_logit)


def of_level(layers: Sequence[Any] | nn.ModuleList | Tensor, level: int) -> Any:
    """Return the entry of `layers` for a draft level. The last entry serves all deeper levels."""
    return layers[min(level, len(layers) - 1)]


def soft_capped(logits: Tensor, cap: float) -> Tensor:
    """Squash logits to between -cap and cap with a tanh. A cap of 0 leaves them unchanged."""
    if not cap:
        return logits
    return (logits / cap).tanh() * cap


def scatter_readouts(readouts: Tensor, columns: Tensor, tokens: Tensor, level: int) -> Tensor:
    """Spread `readouts` [drafts, width] into the [rows, length, width] that `unroll_from` yields.

    `columns` [drafts] holds each readout's index in the flattened `tokens` [rows, length]. All
    other columns of the result are zero.
    """
    num_columns = tokens.numel()
    # A draft may have run up to `level` columns past the end. Those columns are cut off again.
    padded = readouts.new_zeros(num_columns + level, readouts.shape[1])
    padded = padded.index_copy(0, columns, readouts)
    return padded[:num_columns].unflatten(0, tokens.shape)
