"""The decoding engine: one loop that serves plain and speculative decoding, alone or in batches.

Plain decoding is a tree of one node, and one prompt is a batch of one row. So there is a single
loop, `Engine.step`, and a single round. A good order in which to read the files is:

- `batch.py` has the round: draft a tree, verify it, accept a path, and commit that path.
- `proposer.py` and `verifier.py` have the drafting side and the target's side of the round.
- `engine.py` has the loop, which either prefills new requests or runs one round.
- `scheduler.py` decides which requests run, and `runner.py` runs their batches.
- `pool.py` and `prefixes.py` count the cache's pages, and keep earlier texts for reuse.
- `graphs.py` and `graph_round.py` replay the same round from CUDA graphs.
"""
