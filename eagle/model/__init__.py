"""Two adapters for code that was written against other projects.

`ea_model.EaModel` has the interface of upstream EAGLE's class of that name. `speculator.Speculator`
speculates inside transformers' own `generate`. New code is better served by `eagle.load`.
"""
