"""Compares the timing model with the times that AMD measured for AITER's GEMMs, and fits its constants."""
