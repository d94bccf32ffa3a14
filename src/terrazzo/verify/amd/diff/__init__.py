"""What changed between two builds of a code object, so that a commit of binaries can be reviewed."""

from terrazzo.verify.amd.diff.changes import Diff, Edit, KernelDiff
from terrazzo.verify.amd.diff.compare import diff_code_objects

__all__ = ["Diff", "Edit", "KernelDiff", "diff_code_objects"]
