"""Quantisers, and their inverses."""

__all__: list[str] = []
