"""Check a plug-in rule's verdicts, so that a mistake is reported at its cause."""

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import describe, take
from eagle.core.tree import Tree
from eagle.errors import require


class CheckedRule(AcceptRule):
    """A wrapper that runs a plug-in rule, and raises `EagleError` if its verdict is malformed."""

    def __init__(self, name: str, rule: AcceptRule) -> None:
        self._rule = rule
        self._label = f"{name}: __call__()"  # Every error message begins with this label.

        self.lossless = rule.lossless
        self.children = rule.children
        self.reads_q = rule.reads_q
        self.capturable = rule.capturable
        self.needs_whole_batch = rule.needs_whole_batch

    def is_exact(self, sampler: Sampler) -> bool:
        return self._rule.is_exact(sampler)

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        verdict = self._rule(tree, logits, sampler, noise)
        require(isinstance(verdict, Verdict), f"{self._label} must return a Verdict")
        self._check_shapes(verdict, tree, rows=len(logits))
        if sampler.may_read:  # Checking values reads from the device, which a CUDA graph cannot do.
            self._check_values(verdict, tree, logits)
        return verdict

    def _check_shapes(self, verdict: Verdict, tree: Tree, rows: int) -> None:
        """Require that each field of the verdict is a tensor with one integer for each row."""
        for field, value in vars(verdict).items():
            require(
                isinstance(value, Tensor)
                and value.shape == (rows,)
                and value.dtype == tree.tokens.dtype,
                f"{self._label} returned {describe(value)} for {field}, "
                f"but it must be [{rows}] of int64",
            )

    def _check_values(self, verdict: Verdict, tree: Tree, logits: Tensor) -> None:
        """Require that the verdict names a real node and a real token in every row."""
        _, num_nodes, vocab_size = logits.shape

        is_in_tree = (verdict.last >= 0) & (verdict.last < num_nodes)
        require(
            is_in_tree.all() and take(tree.valid, verdict.last[:, None]).all(),
            f"{self._label} returned a `last` that is not a valid node of the tree",
        )

        is_in_vocabulary = (verdict.next_token >= 0) & (verdict.next_token < vocab_size)
        require(
            is_in_vocabulary.all(),
            f"{self._label} returned a `next_token` outside the vocabulary of {vocab_size}",
        )
