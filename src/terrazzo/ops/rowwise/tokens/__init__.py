"""Gathering and scattering the rows of tokens."""

__all__: list[str] = []
