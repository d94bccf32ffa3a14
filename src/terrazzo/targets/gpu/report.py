"""TEMPORARY"""

# TEMPORARY
from terrazzo.targets.gpu.binary import KernelReport as KernelReport


def main_loop_of(code, assembly, target):
    return target.backend.main_loop(code, assembly)
