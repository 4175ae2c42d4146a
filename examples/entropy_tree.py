"""A tree policy that grows wide where the drafter is unsure, and deep where it is sure.

With the entropy H of the drafter's best guesses at a node, the node gets

    round(exp(H))

children. That number is the perplexity: 1 if the drafter is sure, and k if it is torn between k
tokens. A path ends when its probability falls under `min_probability`.

Try it from this folder:

    eagle generate "Why is the sea salty?" --tree entropy_tree:EntropyTree --levels 5 --width 3
"""

import torch

from eagle.tree import Frontier, Limits, Tree, TreeBuilder, TreePolicy


class EntropyTree(TreePolicy):
    """A tree of up to `levels` levels, with up to `width` nodes on each."""

    width: int

    # The flags --levels, --width and --min-probability set the parameters of the same names.
    def __init__(self, levels: int = 6, width: int = 4, min_probability: float = 0.05) -> None:
        self.levels = levels
        self.width = width
        self.nodes = levels * width
        self.min_probability = min_probability

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        builder = TreeBuilder(frontier, limits)
        for _ in range(self.levels):
            # Each node's children come in order of rank, with the best one first.
            log_probabilities = builder.children(self.width)  # [rows, nodes, width]

            # A node keeps as many children as its perplexity.
            entropy = torch.special.entr(log_probabilities.softmax(-1)).sum(-1, keepdim=True)
            num_children = entropy.exp().round()
            ranks = torch.arange(self.width, device=entropy.device)
            is_among_best = ranks < num_children

            # A path ends when it becomes unlikely, so only confident paths go deep.
            path_probabilities = (builder.path_scores[:, :, None] + log_probabilities).exp()
            is_likely = path_probabilities >= self.min_probability

            can_grow = builder.add_level(is_among_best & is_likely, most=self.width)
            if not can_grow:
                break
        return builder.tree()
