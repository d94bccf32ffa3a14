"""Tiles on a CPU: their layouts, their storage, and their expansion into loops over vectors."""
