"""Find the mistake that keeps a head's acceptance low. This is what `eagle doctor` does.

A head that trained well but accepts little is usually being run differently from how it was
trained: with other taps, another RoPE or another chat template. The doctor answers a few questions,
and replays them under each change that would undo one of the usual mistakes.

`suspects.py` lists the mistakes, `trials.py` measures tau under one change, and `examination.py`
decides which changes helped by more than chance.
"""
