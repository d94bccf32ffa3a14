"""NVIDIA GPUs: a file for each chip, the backend, and the search for ptxas."""
