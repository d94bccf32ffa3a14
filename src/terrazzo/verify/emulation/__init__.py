"""The execution core that the AMD and the PTX emulators share.

An instruction's semantics is a function of symbolic `Lanes`, which appends *steps*. The steps, in `native`,
are written in Terrazzo's language, and compiled once for each emulator.
"""
