"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.gpu.assembly import CLASSES as CLASSES
