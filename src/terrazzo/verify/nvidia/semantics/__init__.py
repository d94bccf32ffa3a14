"""What each PTX instruction does, as a function of symbolic lanes. Importing a module registers its own."""

from terrazzo.verify.nvidia.semantics import (  # noqa: F401
    asynchronous,
    atomics,
    comparisons,
    control,
    conversions,
    crosslane,
    floats,
    integers,
    matrix,
    memory,
    wmma,
)
from terrazzo.verify.nvidia.semantics.table import semantics_of as semantics_of
