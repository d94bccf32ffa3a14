"""AMD GPUs: a file for each chip, their shared atoms, the emitter, hazard fix-ups and the backend."""
