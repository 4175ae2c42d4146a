"""The loaded target, as a drafter may use it. `eagle.drafters` exports these names.

A drafter can run the target, or only some of its layers, on the target's own cache or on a part of
it. It shares the target's weights. Nothing here writes to those weights or to the cached text (see
`core/target_cache.py`), so such a drafter can change the output no more than any other.
"""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from eagle.core.target import ForwardBatch
from eagle.core.target_cache import Spans, TargetCache, fork_of, open_cache
from eagle.core.tensors import describe, padded
from eagle.core.tree_mask import TreeMask
from eagle.drafters.sample_text import sample_text
from eagle.errors import EagleError, require
from eagle.models.loaded import Models
from eagle.models.network import NetworkOutput
from eagle.models.tuned_decoder import TunedDecoder


class DraftTarget:
    """The loaded target, which a drafter finds in `DraftContext.target`.

    To run it while drafting, set `Drafter.runs_target`, and start a walk for each tree:

    ```python
    def begin_tree(self, cache):
        self.walk = self.target.walk(cache, skip_layers=[3, 5])


    def guess(self):
        return Guess(self.walk.logits.log_softmax(-1))


    def descend(self, parents, tokens):
        self.walk.descend(parents, tokens)
    ```
    """

    def __init__(self, models: Models) -> None:
        self._models = models

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        """Return the target's embeddings `[..., hidden_size]` of the token ids `[...]`."""
        decoder = self._models.decoder
        return decoder.embed(_checked_tokens(tokens, decoder.vocab_size).to(decoder.device))

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        """Apply the target's output layer to last hidden states `[..., hidden_size]`."""
        hidden_size = self._models.target.hidden_size
        require(
            isinstance(states, Tensor) and states.shape[-1:] == (hidden_size,),
            f"logits() takes states of [..., {hidden_size}], not {describe(states)}",
        )
        decoder = self._models.decoder
        return decoder.logits(states.to(decoder.device, self._models.placement.dtype))

    def walk(
        self, cache: TargetCache, *, skip_layers: Collection[int] = (), spans: Spans | None = None
    ) -> "TargetWalk":
        """Start running the target down a tree, from the roots of `cache`.

        Args:
            cache: The argument of `Drafting.begin_tree`, or a result of `read`.
            skip_layers: The layers to leave out, counted from 0. Each returns its input.
            spans: For each row, the ranges of cached positions to attend to, such as
                `[range(4), range(length - 256, length)]`. Each is widened to whole pages of the
                cache, and the text's last, partly filled page is always included. The tokens keep
                their positions. Recurrent layers still read the whole text. The default is all.
        """
        layers = self._models.target.shape.layers
        skipped = frozenset(map(operator.index, skip_layers))  # They may come in a tensor.
        require(
            skipped < set(range(layers)),
            f"cannot skip the layers {sorted(skipped)}: the target's layers are 0 to "
            f"{layers - 1}, and at least one must remain",
        )
        if spans is not None:
            require(
                len(spans) == len(cache.lengths) and all(map(_are_ranges, spans)),
                f"spans must have a list of ranges for each of the {len(cache.lengths)} rows",
            )
        return TargetWalk(tuned_decoder_of(self._models), cache, skipped, spans)

    @torch.inference_mode()
    def read(self, texts: Sequence[Sequence[int]]) -> TargetCache:
        """Run the whole target on some texts of the drafter's own, and return their cache.

        Each text is a list of at least two token ids, and its last token becomes the root. A
        drafter can calibrate itself on such a cache, which stays valid for as long as it is kept.
        """
        decoder = tuned_decoder_of(self._models)
        context_length = self._models.stops.context_length
        require(
            texts and all(2 <= len(text) <= context_length for text in texts),
            f"read() takes a list of texts, each of 2 to {context_length} token ids",
        )
        contexts = padded([list(text[:-1]) for text in texts], decoder.device)
        roots = contexts.new_tensor([text[-1] for text in texts])
        cache = decoder.new_cache(len(texts))
        batch = ForwardBatch(
            tokens=_checked_tokens(contexts, decoder.vocab_size),
            cache=cache,
            counts=[len(text) - 1 for text in texts],
        )
        with self._models.lock:
            decoder.forward(batch)
        return TargetCache(cache, roots)

    def sample_text(self) -> tuple[list[int], list[int]]:
        """Return the token ids of a short prompt, and of an answer that the target writes for it.

        The answer is sampled with a fixed seed, and has at most 96 tokens.
        """
        with self._models.lock:
            prompt, answer = sample_text(self._models)
        return list(prompt.tokens), answer


class TargetWalk:
    """The target's passes down one tree, a level at a time. `DraftTarget.walk` starts one.

    The *frontier* is the deepest level so far, and at first holds only each row's root. A level is
    run when its `logits` or `states` are first read.
    """

    def __init__(
        self,
        decoder: TunedDecoder,
        cache: TargetCache,
        skipped: frozenset[int],
        spans: Spans | None,
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._skipped = skipped
        self._spans = spans
        self._fork = None
        self._tokens = cache.roots[:, None].clone()
        self._mask = TreeMask.causal(len(self._tokens), 1, decoder.device)
        self._depth = 0
        self._output: NetworkOutput | None = None

    @property
    def logits(self) -> Tensor:
        """`[rows, nodes, vocab]` The logits after each node of the frontier, in float32."""
        logits = self._run_frontier().logits
        assert logits is not None
        return logits.float()

    @property
    def states(self) -> Tensor:
        """`[rows, nodes, hidden_size]` The last hidden state at each node of the frontier."""
        return self._run_frontier().features

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the frontier with the next level. The arguments are `Drafting.descend`'s."""
        rows, frontier_size = self._tokens.shape
        require(
            parents.dim() == 2 and parents.shape == tokens.shape and len(parents) == rows,
            f"descend() takes parents and tokens of [{rows}, nodes], not {describe(parents)} and "
            f"{describe(tokens)}",
        )
        require(
            _are_indices(parents, frontier_size),
            f"descend() takes parents from 0 to {frontier_size - 1}",
        )
        self._run_frontier()  # The children attend to their parents' keys and values.
        self._depth += 1
        self._mask = self._mask.below(parents.to(self._decoder.device), self._depth)
        self._tokens = tokens
        self._output = None

    def logits_along(self, tokens: Tensor) -> Tensor:
        """Run each root, followed by the chain `tokens` `[rows, length]`, in a single pass.

        Return the logits `[rows, 1 + length, vocab]` after the root and after each token. The walk
        itself does not move. This shows how well a part of the target predicts a known text.
        """
        roots = self._cache.roots[:, None]
        require(
            tokens.dim() == 2 and len(tokens) == len(roots),
            f"logits_along() takes tokens of [{len(roots)}, length], not {describe(tokens)}",
        )
        chains = torch.cat([roots, tokens.to(roots.device)], 1)
        rows, length = chains.shape
        mask = TreeMask.causal(rows, length, self._decoder.device)
        fork = open_cache(self._cache).fork(self._spans)
        # A search tries many parts once each, and compiling one takes longer than running it.
        logits = self._run(chains, fork, mask, may_compile=False).logits
        assert logits is not None
        return logits.float()

    def _run_frontier(self) -> NetworkOutput:
        if self._output is None:
            open_cache(self._cache)  # This raises an error if the walk has outlived its round.
            if self._fork is None:
                self._fork = fork_of(self._cache, self._spans)
            # A compiled pass derives the positions from the cache's length, which spans shorten.
            may_compile = self._spans is None
            self._output = self._run(self._tokens, self._fork, self._mask, may_compile=may_compile)
        return self._output

    @torch.inference_mode()
    def _run(
        self, tokens: Tensor, fork: object, mask: TreeMask, *, may_compile: bool
    ) -> NetworkOutput:
        decoder = self._decoder
        tokens = _checked_tokens(tokens, decoder.vocab_size).to(decoder.device)
        return decoder.run_part(tokens, fork, mask, self._skipped, may_compile=may_compile)


def tuned_decoder_of(models: Models) -> TunedDecoder:
    """Return the target's decoder, or raise an error if a drafter cannot run it."""
    require(not models.is_hosted, "a drafter cannot run a target that is on --server")
    decoder = models.decoder
    if not isinstance(decoder, TunedDecoder):
        raise EagleError(
            f"a drafter cannot run {models.target.name}, because that needs a decoder-only model "
            "on the tuned path; leave out --device-map, and look for a warning that says why"
        )
    return decoder


def _checked_tokens(tokens: Tensor, vocab_size: int) -> Tensor:
    """Return `tokens` after checking them, because the compiled kernels check no bounds."""
    require(
        _are_indices(tokens, vocab_size),
        f"a drafter gave the target tokens that are not integers from 0 to {vocab_size - 1}",
    )
    return tokens


def _are_indices(values: object, size: int) -> bool:
    if not isinstance(values, Tensor) or values.dtype != torch.long or values.numel() == 0:
        return False
    return bool(((values >= 0) & (values < size)).all())


def _are_ranges(row_spans: object) -> bool:
    if not isinstance(row_spans, list | tuple):
        return False
    return all(isinstance(span, range) for span in row_spans)
