"""The training half of `eagle sweep`: train a head for each cell of a grid of training options.

`plan.py` reads the cells from the sweep's file. `cells.py` trains each of them in a process of its
own, which `process.py` runs. `records.py` notices when a cell's options or inputs have changed.
`evaluation/experiments/sweep.py` then decodes with the heads.
"""
