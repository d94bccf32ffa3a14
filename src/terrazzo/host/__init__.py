"""Everything that runs a compiled program, with no compiler. The JIT imports it, and a bundle copies it."""
