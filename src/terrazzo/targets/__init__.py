"""Each target's facts, atoms and lowering, over one shared LLVM emitter. Nothing here is public."""

__all__: list[str] = []
