"""A bundle on disk: its manifest, history, integrity checks and diffs."""
