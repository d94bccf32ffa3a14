"""The JIT: specialises a program for its arguments, compiles it, caches it and loads it."""
