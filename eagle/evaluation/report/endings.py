"""Describe in words the ways in which a round can end."""

from eagle.evaluation.analysis.summary import Summary

# After a round's accepted drafts, the target chooses the next token. Each description says why that
# token was not accepted from the tree, and completes the sentence "The next token was ...".
ENDING_NAMES = {
    "outside_vocabulary": "outside the draft vocabulary",
    "not_among_children": "not among the children",
    "pruned": "drafted, but pruned",
    "tree_ended": "beyond the tree's end",
    "stopped": "beyond the answer's end",
}
PAUSED = "drafting was paused"


def round_endings(summary: Summary) -> dict[str, int]:
    """Map the description of each ending to the number of a run's rounds that ended that way.

    `--tree auto` sometimes pauses drafting, and the answer file logs those rounds as `tree_ended`.
    Such a round says nothing about the tree or the drafter, so it is counted separately, as
    `PAUSED`.
    """
    counts = {ENDING_NAMES[ending]: count for ending, count in summary["draft_endings"].items()}
    paused_rounds = summary["paused_rounds"]
    if paused_rounds:
        counts[ENDING_NAMES["tree_ended"]] -= paused_rounds
        counts[PAUSED] = paused_rounds
    return counts


def ending_remedies(summary: Summary) -> dict[str, str]:
    """Map the description of each ending to advice on how to make that ending rarer."""
    remedies = {
        "outside_vocabulary": "a larger --draft-vocab-size",
        "not_among_children": "a better drafter, or more --width",
        "pruned": "more --nodes",
        "tree_ended": "more --levels or --width",
        "stopped": "",
    }
    if summary["automatic_tree"]:
        remedies["not_among_children"] = "a better drafter"
        remedies["pruned"] = "--tree auto already chose the size"
        remedies["tree_ended"] = "--tree auto already chose the size"

    by_description = {ENDING_NAMES[ending]: remedy for ending, remedy in remedies.items()}
    by_description[PAUSED] = "a fixed tree, such as --tree chain, always drafts"
    return by_description
