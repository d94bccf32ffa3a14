"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.cpu.lowering import emit_offloaded as emit_offloaded
