"""Draft with a head whose levels a back end has compiled, each into one program.

A level is the embedding lookup, the head's layers, the output layer and the choice of each node's
best children. On a CPU, returning to Python between those parts takes longer than the parts do. So
`Head.run_level` is traced once, as the target's layers are. A compiled level maps

    | token id | the parent's state, or the target's features at level 0 |

to

    | the new state | the picks, which are the best tokens and their probabilities | the logits |

for each node. `CompiledDrafting` does the same job as `EagleDrafting` and `StepDrafting`, which are
the plain definitions. `--kernels plain` runs those.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from eagle.backends.interface import Backend, CompiledProgram, Tracer
from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.picking import BestTokens, RankingNoise
from eagle.core.tensors import last_of
from eagle.core.tree_mask import TreeMask
from eagle.heads.base import HeadDrafter, of_level, soft_capped
from eagle.nn.cache import AttentionLayers, KVCache

# Level 0 reads all the newly committed tokens, but needs logits only after each row's last one. For
# up to this many tokens in a batch, the needless logits cost less than a second program does.
_MAX_TOKENS_WITH_LOGITS = 4


class _Level(NamedTuple):
    """The programs of one level. `whole` does the work of the other two in one call."""

    whole: CompiledProgram
    to_state: CompiledProgram
    """This gives only the new state."""
    from_state: CompiledProgram
    """This maps the new state to the whole result."""


class CompiledHead:
    """A head's compiled levels. The constructor raises `Unsupported` if one cannot be compiled."""

    def __init__(self, drafter: HeadDrafter, backend: Backend) -> None:
        self.drafter = drafter
        config = drafter.head.config
        self.picker = backend.new_picker(config.draft_vocab_size, drafter.ids)
        self.max_levels = config.levels if config.levels else math.inf
        shape = getattr(config, "shape", None)  # Only a head with attention has a shape.
        self._attention_layers = AttentionLayers.of(shape) if shape else None

        # A head without a limit on its levels runs the same weights at every level below the first.
        distinct_levels = config.levels if config.levels else 2
        feature_width = (len(drafter.taps) + 1) * config.target_hidden_size
        self.levels: list[_Level] = []
        self.state_widths: list[int] = []
        self._tracers: list[Tracer] = []
        for level in range(distinct_levels):
            self._compile(backend, level, self.state_widths[-1] if level else feature_width)

    def start(self, rows: int) -> "CompiledDrafting":
        drafter = self.drafter
        if self._attention_layers is None:
            return CompiledDrafting(self, cache=None)
        store = drafter.pages.store()
        cache = KVCache(self._attention_layers, rows, store, drafter.like, drafter.attention)
        return CompiledDrafting(self, cache)

    def refresh(self) -> None:
        """Bring the levels up to date with weights that have been overwritten in place."""
        for tracer in self._tracers:
            tracer.refresh()

    def _compile(self, backend: Backend, level: int, input_width: int) -> None:
        """Trace one node's pass through a level, and append the level's programs to `levels`."""
        drafter = self.drafter
        head = drafter.head
        tracer = backend.new_tracer(self._attention_layers or AttentionLayers([]))
        source = torch.zeros(1, 1, 1 + input_width)
        with tracer.recording(source):
            tokens = tracer.as_ids(source[..., :1])
            inputs = head.project(source[..., 1:]) if level == 0 else source[..., 1:]
            # The copy makes the state a distinct tensor in the trace, at which a program can start.
            state = head.run_level(tokens, drafter.embed(tokens), inputs, level, tracer).clone()
            output_layer = of_level(drafter.output_layers, level)
            logits = output_layer(head.level_readout(state, level))
            logits = soft_capped(logits, head.config.soft_cap)
            picks = tracer.pick(self.picker, logits)

        programs = _Level(
            whole=tracer.compile("whole", source, lambda: [state, picks, logits]),
            to_state=tracer.compile("to state", source, lambda: [state]),
            from_state=tracer.compile("from state", state, lambda: [state, picks, logits]),
        )
        self._tracers.append(tracer)
        self.levels.append(programs)
        self.state_widths.append(state.shape[-1])


class CompiledDrafting(Drafting):
    """A compiled head's state for one batch: its frontier, and its cache if it has attention.

    The few numbers that a level needs are arranged in NumPy, whose calls are cheaper than torch's.
    """

    _results: Tensor
    """[rows, nodes, width] The output of the frontier's level. If the head ignores its tokens
    (`Head.reads_tokens`), all nodes have the same output, and only one is computed."""
    _nodes: int
    """The number of nodes in the frontier."""
    _level: int
    _depths: np.ndarray
    """This and `_visible` are the fields of the frontier's `TreeMask`."""
    _visible: np.ndarray

    def __init__(self, head: CompiledHead, cache: KVCache | None) -> None:
        self._head = head
        self._cache = cache
        self._logit_count = head.drafter.head.config.draft_vocab_size

    def advance(self, committed: Committed) -> None:
        programs = self._head.levels[0]
        cache = self._cache
        if cache is None:
            # Without attention, only each row's last token matters.
            self._start_at(programs.whole.run(last_of(_inputs_of(committed), committed.counts)))
            return

        # A prefix that a prompt shares with an earlier text is restored instead of recomputed.
        uncached = committed.without_first(cache.restore_shared_prefixes(committed))
        inputs = _inputs_of(uncached)
        rows, tokens, _ = inputs.shape
        if rows * tokens <= _MAX_TOKENS_WITH_LOGITS and min(uncached.counts) == tokens:
            attend = cache.attention(_causal_mask(rows, tokens))
            results = programs.whole.run_over(inputs, attend)
            cache.commit(path=None, counts=uncached.counts)
            self._start_at(results[:, -1:])
            return

        chunk_states = [
            programs.to_state.run_over(inputs[:, chunk], attend)
            for chunk, attend in cache.extend(uncached.counts)
        ]
        root_states = last_of(torch.cat(chunk_states, 1), uncached.counts)
        self._start_at(programs.from_state.run(root_states))

    def best_tokens(self, count: int, noise: RankingNoise | None) -> BestTokens:
        rows, distinct_nodes, _ = self._results.shape
        if self._level >= self._head.max_levels:
            return [[[] for _ in range(self._nodes)] for _ in range(rows)]

        picker = self._head.picker
        if noise:
            best = picker.best(self._logits(), count, noise)
        else:
            state_width = of_level(self._head.state_widths, self._level)
            best = picker.read(self._results[..., state_width : -self._logit_count], count)
        return best if distinct_nodes == self._nodes else [row * self._nodes for row in best]

    def guess(self) -> Guess:
        if self._level >= self._head.max_levels:
            # The tree is deeper than this head can draft, so no token gets any probability.
            return Guess(self._results.new_full((len(self._results), self._nodes, 1), -math.inf))
        log_probabilities = self._logits().log_softmax(-1)
        return Guess(log_probabilities.expand(-1, self._nodes, -1), self._head.drafter.ids)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        rows, self._nodes = parents.shape
        self._level += 1
        if self._level >= self._head.max_levels:
            return
        if not self._head.drafter.head.reads_tokens:
            # All the nodes of a level get the same result, so only one is run.
            tokens = tokens[:, :1]
            parents = torch.zeros_like(tokens)

        parent_index = (np.arange(rows)[:, None], parents.numpy())
        state_width = of_level(self._head.state_widths, self._level - 1)
        inputs = np.empty((*tokens.shape, 1 + state_width), np.float32)
        inputs[..., 0] = tokens.numpy()
        inputs[..., 1:] = self._results.numpy()[..., :state_width][parent_index]

        program = of_level(self._head.levels, self._level).whole
        if self._cache is None:
            self._results = program.run(torch.from_numpy(inputs))
        else:
            attend = self._cache.attention(self._mask_below(parent_index))
            self._results = program.run_over(torch.from_numpy(inputs), attend)

    def join(self, other: Self) -> None:
        if self._cache is not None and other._cache is not None:
            self._cache.join(other._cache)
        self._start_at(torch.cat([self._results, other._results]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        if self._cache is not None:
            self._cache.keep_rows(rows)
        self._start_at(self._results[list(rows)])

    def save(self, row: int) -> object:
        return None if self._cache is None else self._cache.save(row)

    def _logits(self) -> Tensor:
        return self._results[..., -self._logit_count :]

    def _start_at(self, root_results: Tensor) -> None:
        """Reset the frontier to the roots, whose results are [rows, 1, width]."""
        self._results = root_results
        self._nodes = 1
        self._level = 0
        # As in `TreeMask.empty`, the roots have no scratch slots, because they are committed.
        self._depths = np.empty((len(root_results), 0), np.int64)
        self._visible = np.empty((len(root_results), 1, 0), bool)

    def _mask_below(self, parent_index: tuple[np.ndarray, np.ndarray]) -> TreeMask:
        """Do what `TreeMask.below` does to the frontier's mask, and return the new mask."""
        rows, earlier_slots = self._depths.shape
        slots = earlier_slots + self._nodes

        depths = np.full((rows, slots), self._level - 1, np.int64)
        depths[:, :earlier_slots] = self._depths
        visible = np.empty((rows, self._nodes, slots), bool)
        visible[..., :earlier_slots] = self._visible[parent_index]
        visible[..., earlier_slots:] = np.eye(self._nodes, dtype=bool)

        self._depths = depths
        self._visible = visible
        return TreeMask(torch.from_numpy(depths), torch.from_numpy(visible))


def _inputs_of(committed: Committed) -> Tensor:
    """Return level 0's inputs [rows, tokens, 1 + width]: each next token's id, and the features."""
    return torch.cat([committed.next_tokens[..., None], committed.features], -1)


@cache
def _causal_mask(rows: int, tokens: int) -> TreeMask:
    return TreeMask.causal(rows, tokens, torch.device("cpu"))
