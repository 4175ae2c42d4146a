"""The types and interfaces that every other part of the package shares.

Start with `tree.py` and `tree_mask.py`, which define a draft tree and the attention mask under
which the target verifies it. Four interfaces then divide a round of speculative decoding:

- A `Drafter` (`drafter.py`) gives probabilities for the next token. It knows no tree shapes.
- A `TreePolicy` (`policy.py`) decides which of those tokens become nodes. It knows no models.
- A `Decoder` (`target.py`) is the target model, which scores every node in one forward pass.
- An `AcceptRule` (`rule.py`) picks the path to keep. It knows no caches.

`records.py` has the requests and the answers, `pages.py` has the memory of the KV caches, and
`sampling.py` and `noise.py` turn logits into tokens.
"""
