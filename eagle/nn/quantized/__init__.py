"""Read the weights of published quantized checkpoints.

Each format has a file that turns its tensors into a `QuantizedMatrix` (matrix.py), so the kernels
need to know only one form. `QuantizedCheckpoint` (checkpoint.py) presents those matrices under the
names that an unquantized checkpoint would have. A `QuantizedTensor` (tensor.py) carries a matrix
through the loaders to a back end, which may then keep it quantized.
"""
