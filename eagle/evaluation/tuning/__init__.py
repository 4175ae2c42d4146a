"""Find the best tree for a drafter, from a finished answer file.

Whether a tree accepts a token depends only on how the drafter ranks that token among its guesses.
`ranks.py` records those ranks once, in a replay. After that, any tree can be evaluated without a
model. For `eagle tune`, `search.py` and `tune.py` find the best static tree. For `eagle oracle`,
`oracle.py` finds the best result that is possible if every round may have a different tree.
"""
