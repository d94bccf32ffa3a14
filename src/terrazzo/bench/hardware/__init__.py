"""Operators timed on a real GPU, beside PyTorch's and Triton's. `make gpu-check` is the interface."""
