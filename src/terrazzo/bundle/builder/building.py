# TEMPORARY
from typing import Any

from terrazzo.bundle.builder.build import parameters_of

__all__ = ["parameters_of"]


def _kind_name(p: Any) -> str:
    return "constant" if p.is_constant else p.kind.__name__.lower() if p.kind else "any"
