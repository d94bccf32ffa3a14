"""What the LLVM-based backends share: the emitter and the code generator."""
