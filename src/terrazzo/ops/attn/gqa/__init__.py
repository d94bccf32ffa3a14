"""Grouped-query attention, and its KV cache."""

__all__: list[str] = []
