"""The GPU's kernels, written in Triton, which comes with torch's CUDA builds.

When a GPU decodes a few tokens, launching a kernel can take longer than running it. So each kernel
here fuses several of torch's operations. Each file's header says where to find the same computation
in plain torch.

A public function allocates the results and launches a kernel on a grid. One instance of the kernel,
which Triton calls a *program*, runs for each point of the grid. Triton compiles a kernel at its
first use, and again for each new value of its upper-case parameters. Sizes that change from round
to round are listed in `do_not_specialize`, so that they cause no further compiling.

Triton needs the size of a block of elements to be a power of two. So blocks are padded, and loads
and stores carry a mask of the elements that really exist.
"""
