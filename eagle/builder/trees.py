"""Turn --tree, its sizes and --schedule into a tree policy."""

from eagle import registry
from eagle.builder.resolve import given_sizes, tree_parameters
from eagle.core.policy import TreePolicy
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.tree.checked import CheckedTree
from eagle.tree.scheduled import ScheduledTree
from eagle.tree.schedules.base import Schedule


def build_tree(models: Models, options: DraftOptions) -> TreePolicy:
    """Build the tree policy that the resolved `options` name, without its schedule.

    A plug-in is wrapped, so that each tree that it drafts is checked.
    """
    name = options.tree or "auto"
    settings = given_sizes(options)
    if "costs" in tree_parameters(name):
        settings["costs"] = models.costs
    policy = registry.build("tree", name, TreePolicy, **settings)
    return policy if registry.is_built_in("tree", name) else CheckedTree(name, policy)


def with_schedule(policy: TreePolicy, options: DraftOptions) -> TreePolicy:
    """Wrap `policy` so that --schedule decides how many of its levels each round drafts."""
    if options.schedule == "fixed":
        return policy
    schedule = registry.build(
        "schedule",
        options.schedule,
        Schedule,
        max_levels=policy.shape.levels,
        confidence_threshold=options.confidence_threshold,
    )
    return ScheduledTree(policy, schedule)
