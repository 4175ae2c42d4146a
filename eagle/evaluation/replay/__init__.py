"""Find the rounds that another drafter or tree would have taken on a finished answer.

Under the `exact` acceptance rule, an answer's text does not depend on what was drafted. So once the
text is known, the target has to run over it only once, as a prefill, to give the drafter its
features. A draft is then accepted exactly if it matches the text, and nothing needs verifying.

A replay runs the ordinary engine, with a stand-in for the target:

1. `source.py` reads the answer file, and `recording.py` rebuilds the request of each turn.
2. `features.py` runs the real target over each text.
3. `rounds.py` runs the engine on `recorded_target.py`, the stand-in, which returns the recorded
   tokens and features.
4. `runner.py` writes the rounds to a new answer file.

A replay measures no times. `costs.py` measures a cost model from which its speedup can be
predicted.
"""
