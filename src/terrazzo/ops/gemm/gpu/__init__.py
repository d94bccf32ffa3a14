"""The GEMM on GPUs: one mainloop for every chip, generic over the chip's atoms."""
