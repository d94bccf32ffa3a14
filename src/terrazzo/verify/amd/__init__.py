"""Reads, emulates and checks AMD code objects, ours or anyone's."""

__all__: list[str] = []
