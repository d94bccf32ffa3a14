"""Ahead-of-time builds. The interface is `terrazzo compile`; no name here is public."""

__all__: list[str] = []
