"""The optimizers that apply a step's gradient to the head, and that save their own state.

`base.py` has their interface. `pytorch.py` trains in one process, with Muon or AdamW.
`deepspeed.py` trains on any number of ranks, with AdamW under ZeRO. The training loop is the same
for both, and it sets the learning rate of each step.
"""
