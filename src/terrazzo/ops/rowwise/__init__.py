"""Memory-bound operators that stream through the rows of a matrix."""
