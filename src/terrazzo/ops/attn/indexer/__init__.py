"""The indexer of sparse attention: it scores every key cheaply, and picks the best for each token."""
