"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.backend import Resources as Resources
