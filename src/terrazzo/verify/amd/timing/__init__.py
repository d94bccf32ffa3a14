"""Estimates the time of AMD kernels without the GPU. docs/guides/estimate-time.md describes it."""
