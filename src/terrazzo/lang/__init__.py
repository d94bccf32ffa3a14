"""The kernel language. Its public names are exported by `terrazzo` itself.

Each folder builds on those before it: `hardware`, `core`, `ops`, `frontend`.
"""

# These fill in `semantics.SEMANTICS`.
from terrazzo.lang.ops import dots, instructions  # noqa: F401
