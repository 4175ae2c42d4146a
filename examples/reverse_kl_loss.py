"""A token loss: the reverse KL divergence between the head's distribution q and the target's p.

    KL(q || p) = sum over tokens x of q(x) * (log q(x) - log p(x))

Cross-entropy punishes a head for missing any token that the target might write. The reverse KL
punishes it for proposing tokens that the target would not, so the head commits to the main modes.

Try it from this folder:

    eagle train --loss reverse_kl_loss:reverse_kl --data data.jsonl --output-dir head
"""

from torch import Tensor


def reverse_kl(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the loss of each token [tokens], from two sets of logits [tokens, vocab]."""
    log_q = draft_logits.log_softmax(-1)
    log_p = target_logits.log_softmax(-1)
    return (log_q.exp() * (log_q - log_p)).sum(-1)
