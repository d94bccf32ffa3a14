"""NVIDIA GPUs: facts and atoms, the emitter, and ptxas."""
