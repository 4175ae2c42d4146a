"""The CPU's `Picker`: compiled steps that add Gumbel noise to logits, and find the best tokens.

A node's *picks* are a row of floats: MAX_PICKS token ids, and then their log-probabilities. An
unused place has the log-probability -inf. The noise is that of `eagle.core.noise`.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import LANES, Array, floats, helper, pointer, rounded_up
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    address_of,
    context_of,
    lazy_step,
    row_of,
    share_of,
    token_count,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    Value,
    Vectors,
    constant,
    int_constant,
    vector_loop,
)
from eagle.core.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER, token_keys
from eagle.core.picking import MAX_PICKS, BestTokens, RankingNoise
from eagle.core.sampling import MIN_TEMPERATURE

PICKS_WIDTH = 2 * MAX_PICKS
# At this temperature only the noise counts already, and a higher one could overflow float32.
_MAX_TEMPERATURE = 1e30
_BLOCK_SIZE = 64  # The search skips a block of this many scores if none of them is good enough.


class CpuPicker:
    """A `Picker` for logits of the length `width`. `ids` holds each logit's token, or is None."""

    def __init__(self, width: int, ids: Tensor | None) -> None:
        self._width = width
        self._ids = torch.arange(width, device="cpu") if ids is None else ids.contiguous()

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Append the step that turns the logits in `source` into picks in `target`."""
        program.add(_find_best(), source, target, self._width, MAX_PICKS, self._ids.data_ptr())

    def best(self, logits: Tensor, count: int, noise: RankingNoise | None = None) -> BestTokens:
        if noise is None:
            return self.read(self._greedy_program.run(logits), count)
        # The noise is added to logits / temperature, and the sum is then scaled back.
        factors = (noise.temperature, noise.share, noise.temperature)
        return self.read(_run_with_noise(self._ranking_program, logits, noise.keys, factors), count)

    def sample(self, logits: Tensor, keys: Tensor, temperature: float) -> Tensor:
        picks = _run_with_noise(self._sampling_program, logits, keys, (temperature, 1, 1))
        return picks[..., 0].long()

    def read(self, picks: Tensor, count: int) -> BestTokens:
        best_tokens = []
        for row in picks.tolist():
            row_tokens = []
            for node in row:
                pairs = zip(node[:count], node[MAX_PICKS:], strict=False)
                row_tokens.append([(int(id_), score) for id_, score in pairs if score > -math.inf])
            best_tokens.append(row_tokens)
        return best_tokens

    @cached_property
    def _greedy_program(self) -> Program:
        program = Program(self._width, PICKS_WIDTH)
        self.add_to(program, program.input, program.output)
        return program

    @cached_property
    def _ranking_program(self) -> Program:
        return self._program_with_noise(count=MAX_PICKS)

    @cached_property
    def _sampling_program(self) -> Program:
        return self._program_with_noise(count=1)

    def _program_with_noise(self, count: int) -> Program:
        # `_add_gumbel_noise` works on whole vectors, so its buffer and the keys are padded.
        padded_width = rounded_up(self._width, LANES)
        all_keys = token_keys(int(self._ids.max()) + 1, self._ids.device)
        keys = all_keys.new_zeros(padded_width)
        keys[: self._width] = all_keys[self._ids]

        program = Program(self._width, PICKS_WIDTH)
        program.keep_alive.append(keys)
        noisy = program.buffer("noisy", padded_width)
        program.add(_add_noise(), program.input, noisy, self._width, keys.data_ptr())
        program.add(_find_best(), noisy, program.output, self._width, count, self._ids.data_ptr())
        return program


def _run_with_noise(
    program: Program, logits: Tensor, keys: Tensor, factors: tuple[float, float, float]
) -> Tensor:
    """Run a program that begins with `_add_noise`, which describes the three `factors`.

    `keys` has a key for each node, or one for each row.
    """
    temperature, noise_share, final_factor = factors
    temperature = min(max(temperature, MIN_TEMPERATURE), _MAX_TEMPERATURE)
    final_factor = min(final_factor, _MAX_TEMPERATURE)
    factor_bits = np.array([temperature, noise_share, final_factor], np.float32).view(np.int32)
    keys = keys.contiguous()
    nodes_per_key = logits.shape[1] // keys.shape[1]
    return program.run(logits, [keys.data_ptr(), nodes_per_key, *factor_bits.tolist()])


@lazy_step
def _add_noise(run: int, arguments: int, share: int) -> None:
    """Write ((logit - largest logit) / temperature + noise_share * noise) * final_factor.

    The run's context holds the address of the positions' keys, the number of nodes that use one
    key, and the bits of the three factors. `token_keys` is the address of each logit's key.
    """
    source, target, width, token_keys = unpack(arguments, 4)
    keys, nodes_per_key, temperature, noise_share, final_factor = unpack(context_of(run), 5)
    for node in share_of(run, share, token_count(run)):
        logits = address_of(run, source, node)
        noisy = address_of(run, target, node)
        key = np.int64(pointer(keys, np.int32)[node // nodes_per_key])
        _add_gumbel_noise(
            (logits, width, key, token_keys, temperature, noise_share, final_factor, noisy)
        )


@lazy_step
def _find_best(run: int, arguments: int, share: int) -> None:
    """Write the picks of the `count` best of each node's scores. A tie goes to the earlier score.

    `ids` is the address of each score's token. With a `count` of 1, no softmax is computed, and the
    log-probability is left as the score. Scores that are NaN or -inf are never picked.
    """
    source, target, width, count, ids = unpack(arguments, 5)
    for node in share_of(run, share, token_count(run)):
        picks = row_of(run, target, node, PICKS_WIDTH)
        picks[:MAX_PICKS] = 0
        picks[MAX_PICKS:] = -np.inf
        best_scores = picks[MAX_PICKS : MAX_PICKS + count]

        scores = address_of(run, source, node)
        for start in range(0, width, _BLOCK_SIZE):
            block = floats(scores, width)[start : start + _BLOCK_SIZE]
            worst_kept = best_scores[count - 1]
            better_count = np.int32(0)  # LLVM vectorizes a count, but not a search that stops.
            for i in range(len(block)):
                better_count = np.int32(better_count + np.int32(block[i] > worst_kept))
            if better_count:
                for i in range(len(block)):
                    if block[i] > best_scores[count - 1]:
                        _insert(picks, best_scores, pointer(ids, np.int64)[start + i], block[i])

        if count > 1:
            _normalize(best_scores, scores, width)


@helper
def _insert(best_ids: Array, best_scores: Array, token: int, score: np.float32) -> None:
    """Put a token in its place among the best so far, and drop the last of those."""
    place = len(best_scores) - 1
    while place > 0 and score > best_scores[place - 1]:
        best_ids[place] = best_ids[place - 1]
        best_scores[place] = best_scores[place - 1]
        place -= 1
    best_ids[place] = token
    best_scores[place] = score


@helper
def _normalize(best_scores: Array, scores: int, width: int) -> None:
    """Turn `best_scores` into log-probabilities under the softmax of all the `scores`.

    If any score is NaN or +inf, the results are NaN, which `CpuPicker.read` leaves out.
    """
    largest = best_scores[0]
    # The loop reads the largest score from this place, and then writes its sum there.
    _sum_of_exponentials((scores, width, np.int64(best_scores.ctypes.data)))
    log_total = np.log(best_scores[0])
    best_scores[0] = largest
    for rank in range(len(best_scores)):
        best_scores[rank] = best_scores[rank] - largest - log_total


def _load_scores(vectors: Vectors, pointer: Value, remaining: Value) -> Value:
    """Load a vector of scores, with -inf in the lanes beyond the `remaining` ones."""
    return vectors.load_first(pointer, remaining, filling=constant(-math.inf))


@vector_loop
def _sum_of_exponentials(vectors: Vectors, scores: Value, width: Value, cell: Value) -> None:
    """Read the largest score from the address `cell`, and write sum(exp(score - largest)) there."""
    builder = vectors.builder
    largest = vectors.broadcast(vectors.load(vectors.at(cell, 0), FLOAT))
    lane_sums = vectors.variable(FLOATS(None))
    for offset, remaining in vectors.loop_over_floats(width):
        part = _load_scores(vectors, vectors.at(scores, offset), remaining)
        weights = vectors.exp(builder.fsub(part, largest))
        builder.store(builder.fadd(builder.load(lane_sums), weights), lane_sums)

    reduce_sum = f"llvm.vector.reduce.fadd.v{LANES}f32"
    total = vectors.call(reduce_sum, FLOAT, [FLOAT(0), builder.load(lane_sums)])
    vectors.store(total, vectors.at(cell, 0))


@vector_loop
def _add_gumbel_noise(
    vectors: Vectors,
    logits: Value,
    width: Value,
    key: Value,
    token_keys: Value,
    temperature_bits: Value,
    share_bits: Value,
    final_factor_bits: Value,
    out: Value,
) -> None:
    """Do the work of `_add_noise` for one node, whose position has the given `key`."""
    builder = vectors.builder
    lane_maxima = vectors.variable(constant(-math.inf))
    for offset, remaining in vectors.loop_over_floats(width):
        part = _load_scores(vectors, vectors.at(logits, offset), remaining)
        builder.store(vectors.larger(part, builder.load(lane_maxima)), lane_maxima)
    largest = vectors.maximum(builder.load(lane_maxima))

    position_keys = vectors.broadcast(builder.trunc(key, INT))
    temperature = vectors.broadcast_bits(temperature_bits)
    noise_share = vectors.broadcast_bits(share_bits)
    final_factor = vectors.broadcast_bits(final_factor_bits)
    for offset, remaining in vectors.loop_over_floats(width):
        keys = builder.xor(vectors.load(vectors.at(token_keys, offset), INTS), position_keys)
        part = _load_scores(vectors, vectors.at(logits, offset), remaining)
        scores = builder.fdiv(builder.fsub(part, largest), temperature)
        noisy = vectors.multiply_add(_gumbel(vectors, keys), noise_share, scores)
        vectors.store(builder.fmul(noisy, final_factor), vectors.at(out, offset))


def _gumbel(vectors: Vectors, keys: Value) -> Value:
    """Hash a vector of keys into Gumbel noise, in the same steps as `eagle.core.noise._gumbel`."""
    builder = vectors.builder
    bits = builder.mul(keys, int_constant(FIRST_MULTIPLIER))
    bits = builder.xor(bits, builder.lshr(bits, int_constant(15)))
    bits = builder.mul(bits, int_constant(SECOND_MULTIPLIER - 2**32))

    top_bits = builder.sitofp(builder.ashr(bits, int_constant(9)), FLOATS)
    uniform = builder.fmul(builder.fadd(top_bits, constant(2**22 + 0.5)), constant(2**-23))
    exponential = builder.fneg(vectors.log(uniform))
    return builder.fneg(vectors.log(exponential))
