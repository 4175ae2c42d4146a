"""Turn --tree, its sizes and --schedule into a tree policy."""

from eagle import registry
from eagle.builder.resolve import SIZES, tree_parameters
from eagle.core.policy import TreePolicy
from eagle.models.loaded import Models
from eagle.options import DraftOptions
from eagle.tree.checked import CheckedTree
from eagle.tree.scheduled import ScheduledTree
from eagle.tree.schedules.base import Schedule


def build_tree(models: Models, options: DraftOptions) -> TreePolicy:
    """The options must be resolved."""
    name = options.tree or "auto"
    sizes = {size: value for size in SIZES if (value := getattr(options, size)) is not None}
    if "costs" in tree_parameters(name):
        sizes["costs"] = models.costs
    policy = registry.build("tree", name, TreePolicy, **sizes)
    return policy if registry.is_built_in("tree", name) else CheckedTree(name, policy)


def with_schedule(policy: TreePolicy, options: DraftOptions) -> TreePolicy:
    if options.schedule == "fixed":
        return policy
    settings = {
        "max_levels": policy.shape.levels,
        "confidence_threshold": options.confidence_threshold,
    }
    return ScheduledTree(policy, registry.build("schedule", options.schedule, Schedule, **settings))
