"""The language's portable operations on tensors, tiles and vectors."""
