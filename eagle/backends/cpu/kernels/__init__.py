"""The CPU's kernels, which numba compiles at their first use.

Decoding a few tokens is limited by how fast the weights can be read, and by the cost of returning
to Python between small operations. So a whole forward pass runs as one *program*: a list of
compiled *steps* that several threads work through together. `program.py` runs programs, and is the
file to read first.

Every step has the signature `(run, arguments, share)`:

- `run` is the address of a table that describes this run of the program: its number of tokens, its
  buffers, and its context. Helpers such as `token_count` and `address_of` read the table.
- `arguments` is the address of the integers that `Program.add` was given. `unpack` reads them.
- `share` says which part of the step's work to do. There is one share for each thread.

Steps pass memory around as plain integer addresses, and nothing checks any bounds. Addresses and
strides count bytes.

Every sum is added up in the same order, whatever the tree, the batch or the number of threads. A
token's results are therefore bit for bit the same however it is decoded.

| Files | Job |
|---|---|
| `compiler`, `vectors`, `program` | compiling, writing vector loops, and running steps |
| `matmul`, `quantized`, `experts`, `weight_memory` | matrix products and their packed weights |
| `float_tile`, `integer_tile` | the inner loops of those products |
| `block`, `attention`, `recurrent`, `copies` | the steps that read the mask or the cache |
| `segment`, `attention_loops` | the parts of attention, and its inner loops |
| `lookup` | reading rows of an embedding table |
| `picking` | finding the best tokens, and sampling |
| `tokenwise` | all the small operations, such as norms and activations |
"""
