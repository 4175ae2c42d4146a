"""Logits processors, which change the target's scores before a token is chosen.

Penalties, banned words and JSON schemas all depend on the text so far. In a draft tree, every node
stands for another text: the answer, followed by the drafts on the node's path. A processor must
give each node exactly the scores that plain decoding would give that text. The acceptance rule
sees only the processed scores, so speculation stays lossless under any processor.

| File            | Holds                                                          |
|-----------------|----------------------------------------------------------------|
| `processors.py` | the choice and order of a request's processors, and their call |
| `penalties.py`  | penalties on the tokens that a text already has                |
| `sequences.py`  | biases and bans that depend on a text's last few tokens        |
| `positions.py`  | processors that depend only on a token's position              |
| `grammar.py`    | JSON schemas                                                   |
"""
