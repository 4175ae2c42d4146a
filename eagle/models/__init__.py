"""Language models: opening their files, loading their weights, and running them for the engine.

A `Target` (`target.py`) is a model that has been opened and checked, but whose weights have not
been read. `opening.py` picks the subclass. Loading a target with a `Placement` (a device, a dtype
and a back end) gives a `LoadedDecoder` (`decoder.py`), which runs forward passes. `Models`
(`loaded.py`) holds one target, its decoder, and everything else that a process's engines share.

Most models run in the `TunedDecoder`, which uses this package's cache and attention and the back
end's optimized kernels. The layers that it runs are a `Network`: either this package's Llama layers
(`llama.py`), or transformers' own modules (`hf/network.py`). `--backend fast|transformers` chooses
between those two. `hf/` also has slower decoders for the models that the `TunedDecoder` cannot run,
and a decoder for encoder-decoder models.

A target's weights can also come from a model in memory, and can be updated while it is loaded.
`live_weights.py` reads them, `updating.py` checks them, and `refill.py` writes them in place.
"""
