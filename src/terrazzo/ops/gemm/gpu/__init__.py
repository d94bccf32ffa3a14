"""The GEMM's GPU schedule, generic over each chip's atoms."""
