"""The language's view of a chip: targets, atoms, asynchronous copies and pipelines."""
