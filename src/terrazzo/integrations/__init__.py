"""Terrazzo inside other libraries. Each subpackage needs its own extra."""

__all__: list[str] = []
