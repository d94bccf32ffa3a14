"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.registry import CHIPS as CHIPS
