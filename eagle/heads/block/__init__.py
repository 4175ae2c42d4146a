"""Block heads, which draft all their levels in one pass: DFlash, DFlash 2, DSpark and Domino.

The pass runs over a *block*, which is the root's token followed by mask tokens. Each place in the
block is a *slot*, and each level of the draft is guessed from one slot. `dflash.py` explains the
method. The other heads extend it, so that a guess depends on the tokens before it.
"""
