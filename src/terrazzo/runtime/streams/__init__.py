"""Streams, events, copies and graphs, and the checker and the profiler that watch them."""
