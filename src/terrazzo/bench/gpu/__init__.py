"""Static figures of the block-scaled GEMM on GPUs, beside those of Triton. Nothing here runs on a GPU."""
