"""Flash attention on CPUs, in float32: one schedule for prefill, and one for decode."""
