"""Check a plug-in rule's verdicts, so that a mistake is reported at its cause."""

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import describe, take
from eagle.core.tree import Tree
from eagle.errors import require


class CheckedRule(AcceptRule):
    def __init__(self, name: str, rule: AcceptRule) -> None:
        self._name, self._rule = name, rule
        self.lossless, self.children, self.reads_q = rule.lossless, rule.children, rule.reads_q
        self.capturable, self.needs_whole_batch = rule.capturable, rule.needs_whole_batch

    def is_exact(self, sampler: Sampler) -> bool:
        return self._rule.is_exact(sampler)

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        verdict, label = self._rule(tree, logits, sampler, noise), f"{self._name}: __call__()"
        require(isinstance(verdict, Verdict), f"{label} must return a Verdict")
        rows, nodes, vocab = logits.shape
        for name, value in vars(verdict).items():
            require(
                isinstance(value, Tensor)
                and value.shape == (rows,)
                and value.dtype == tree.tokens.dtype,
                f"{label} returned {describe(value)} for {name}, but it must be [{rows}] of int64",
            )
        if sampler.may_read:
            last, token = verdict.last, verdict.next_token
            require(
                ((last >= 0) & (last < nodes)).all() and take(tree.valid, last[:, None]).all(),
                f"{label} returned a last that is not a valid node of the tree",
            )
            require(
                ((token >= 0) & (token < vocab)).all(),
                f"{label} returned a next_token outside the vocabulary of {vocab}",
            )
        return verdict
