"""Grouped-query attention, and its KV cache."""
