from terrazzo.ops.packing import SQUARE as SQUARE  # TEMPORARY
