"""Language models: opening their files, loading their weights, and running them for the engine.

A `Target` (`target.py`) is a model that has been opened and checked, but whose weights have not
been read. `opening.py` picks its kind. Loading it under a `Placement` gives a `LoadedDecoder`
(`decoder.py`), which runs forward passes. `Models` (`loaded.py`) holds one target together with
its decoder and all else that a process's engines share.

Most models run in the `TunedDecoder`, which brings this package's cache and attention and the back
end's fast paths. What it runs is a `Network`: this package's Llama layers (`llama.py`), or
transformers' own modules (`hf/network.py`). `--backend fast|transformers` chooses between those
two implementations. `hf/` also has slower decoders for the models that cannot be tuned, and one for
encoder-decoder models.
"""
