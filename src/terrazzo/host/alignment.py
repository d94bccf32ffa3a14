# TEMPORARY
from terrazzo.host.memory import aligned_empty

__all__ = ["aligned_empty"]
