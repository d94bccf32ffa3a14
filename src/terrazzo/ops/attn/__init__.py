"""Attention: grouped-query, multi-head latent, and the indexer of sparse attention."""
