"""CPUs: the paths and their atoms, host detection, and the emitter."""
