"""Ahead-of-time builds. The interface is the command line; no name here is public."""

__all__: list[str] = []
