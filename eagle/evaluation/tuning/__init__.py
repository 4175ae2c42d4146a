"""Find the best tree for a drafter, from a finished answer file.

Whether a tree accepts a token depends only on how the drafter ranks that token among its guesses.
`ranks.py` records those ranks once, in a replay. After that, any tree can be evaluated without a
model. `search.py` and `tune.py` find the best static tree for `eagle tune`, and `oracle.py` finds
the best that any trees could have done for `eagle oracle`.
"""
