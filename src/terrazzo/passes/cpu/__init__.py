"""Tiles on workgroups of one thread: they become loops over vectors."""
