"""The training half of `eagle sweep`: train a head for each cell of a grid of training options.

`plan.py` reads the cells from the sweep's file. `cells.py` trains each of them in a process of its
own. The heads are then decoded, as any sweep's methods are, by `evaluation/experiments/sweep.py`.
"""
