"""Find the mistake that keeps a head's acceptance low. This is what `eagle doctor` does.

A head that trained well but accepts little is usually being run differently from how it was
trained. It may read other layers of the target (its taps), or use another RoPE or chat template.
The doctor has the target answer a few questions. It then measures the head's tau on those answers
under each change that would undo one of the usual mistakes.

`suspects.py` lists the mistakes, `trials.py` measures tau under one change, and `examination.py`
decides which changes helped by more than chance.
"""
