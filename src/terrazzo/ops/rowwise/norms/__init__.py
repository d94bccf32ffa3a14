"""RMSNorm."""

__all__: list[str] = []
