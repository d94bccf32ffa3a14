"""Runs a function's syntax tree: constants are computed at once, and the rest becomes IR."""

__all__: list[str] = []
