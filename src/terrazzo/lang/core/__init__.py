"""The tracer: run-time values, type promotion, and structured control flow."""
