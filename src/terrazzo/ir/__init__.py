"""One small typed SSA IR with structured control flow. `spec.py` defines it. Nothing here is public."""

__all__: list[str] = []
