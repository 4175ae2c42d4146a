"""`--tree auto`, which drafts the tree that is expected to give the most tokens per second.

The best tree depends on the machine, the batch and the text. A GPU verifies sixty nodes for about
the price of one, while a CPU pays for each. So this policy measures what drafting and verifying
cost, and weighs that against the tokens that they bring. Costs are counted in *steps*. One step is
the time that plain decoding takes for one token.

| File                   | Job                                                              |
|------------------------|------------------------------------------------------------------|
| `policy.py`            | picks one of the next two methods for each round                 |
| `by_cost.py`           | grows a tree for as long as another node or level pays           |
| `by_bucket.py`         | picks one of a few fixed sizes, which CUDA graphs can replay     |
| `drafts.py`            | gives each draft a chance of acceptance, and packs the `Tree`    |
| `calibration.py`       | corrects the drafters' probabilities by their recent hits        |
| `costs.py`             | measures the cost of verifying n nodes                           |
| `drafter_estimates.py` | tracks one drafter's cost and gain, and pauses it                |
| `startup_costs.py`     | tracks what a drafter's first guess for an answer costs          |
| `pacer.py`             | stops all drafting for a while when it does not pay              |
"""
