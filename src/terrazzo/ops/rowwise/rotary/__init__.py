"""Rotary position embeddings."""

__all__: list[str] = []
