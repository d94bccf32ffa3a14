"""Descriptions of a chip, as data: its target, its atoms and its shared-memory banks."""
