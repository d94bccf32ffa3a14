# TEMPORARY
from terrazzo.host.memory import current_recycler, recycling

__all__ = ["current_recycler", "recycling"]
