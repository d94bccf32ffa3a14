"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.gpu.assembly import InstructionMix as InstructionMix
