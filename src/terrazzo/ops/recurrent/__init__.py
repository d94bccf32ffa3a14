"""The operators of linear attention, which keep a state of fixed size for each sequence."""
