"""Terrazzo's AITER adapters as a bundle, which needs only PyTorch."""

from terrazzo.compat.aiter import install, package

__all__ = ["install", "package"]
