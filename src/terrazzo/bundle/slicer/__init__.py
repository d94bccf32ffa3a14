"""Extracts from a project the Python definitions that a bundle's exports need."""
