"""What `terrazzo generate` and `terrazzo chat` do with an engine: one timed answer, and a conversation."""
