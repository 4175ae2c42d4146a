"""Everything that depends on the device that a model runs on, or on the kernels that run it.

No other code asks which device or kernels are in use. It asks one of two objects for what it needs:

- A `Hardware` (`hardware.py`) is a device: its memory, its clock, and how to wait for it.
  `devices.hardware_of` returns the `Hardware` for a `torch.device`.
- A `Backend` (`interface.py`) is a way to run models on a `Hardware`: how weights are packed, which
  attention kernels run, and what is compiled or captured. `choice.choose_backend` picks a `Backend`
  from the options, once.

There are three back ends. `reference/` runs the plain definitions in `eagle.nn` on any device.
`cpu/` packs the weights and compiles each forward pass into one program. `cuda/` uses Triton,
flash-attn and CUDA graphs. `self_check.py` compares each fast path with the plain definitions when
a model loads, and turns off any that differs.

The flag `--backend` is a different choice. It picks a model's implementation, in `eagle.models`.
"""
