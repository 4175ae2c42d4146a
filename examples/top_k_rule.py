"""A lossy acceptance rule, which keeps a draft if it is among the target's k likeliest tokens.

Most rules can be written like this one, in two steps. Mark the drafts that pass the rule's test,
and let `longest_path` accept the longest path on which every draft passes.

Try it from this folder:

    eagle generate "Why is the sea salty?" --accept 'top_k_rule:TopKRule(k=2)'
"""

from torch import Tensor

from eagle.acceptance import AcceptRule, Noise, Sampler, Tree, Verdict, longest_path, target_tokens


class TopKRule(AcceptRule):
    """A rule that accepts more drafts as `k` grows, and strays further from the target's text."""

    # Runs with this rule are marked as lossy, and `eagle stats --base` shows how far they drift.
    lossless = False

    def __init__(self, k: int = 3) -> None:
        self.k = k

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        # These are the target's scores after each node. Tokens that sampling excludes get -inf.
        scores = sampler.scores(logits)  # [rows, nodes, vocab]
        k = min(self.k, scores.shape[2])
        kth_best_score = scores.topk(k).values[:, :, -1]  # [rows, nodes]

        # A draft is judged by the scores after its parent, where the target would have chosen it.
        draft_scores = tree.of_tokens(scores)  # [rows, nodes]
        cutoffs = tree.of_parents(kth_best_score)
        passes = draft_scores.isfinite() & (draft_scores >= cutoffs)

        # The round ends with the token that the target itself draws after the last accepted draft.
        next_tokens = target_tokens(tree, logits, sampler, noise)
        return longest_path(tree, passes, next_tokens)
