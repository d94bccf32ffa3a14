"""The CPU paths. Nothing here is public."""

__all__: list[str] = []
