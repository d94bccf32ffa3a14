"""Runs and checks kernels without their hardware."""

__all__: list[str] = []
