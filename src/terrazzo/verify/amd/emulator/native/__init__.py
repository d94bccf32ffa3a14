"""The part of the emulator that is compiled: a few dozen steps in the kernel language, and their loop."""
