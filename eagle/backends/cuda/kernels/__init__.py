"""GPU kernels in Triton, which comes with torch's CUDA builds. It compiles them at first use."""
