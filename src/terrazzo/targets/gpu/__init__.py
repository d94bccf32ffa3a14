"""What AMD and NVIDIA GPUs share: their kind of facts, the bodies of their atoms, and an emitter."""
