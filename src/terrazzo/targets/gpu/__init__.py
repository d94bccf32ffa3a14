"""What every GPU backend shares: chip facts, atom bodies, binaries and reports, and an LLVM emitter."""
