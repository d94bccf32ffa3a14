"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.amd.backend import resources_of as resources_of
