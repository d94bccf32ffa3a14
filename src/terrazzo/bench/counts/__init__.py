"""The examples beside the same kernels in Triton: instructions executed, spills and compile time."""
