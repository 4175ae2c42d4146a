"""Find the faults that would waste a training run without ever raising an error.

A wrong loss mask, or features from the wrong layer, still give a loss that falls. The head's drafts
are then simply never accepted. `eagle check` runs all of these checks, and training runs most of
them before its first step. Each check yields `Finding`s, and `report` prints them.
"""
