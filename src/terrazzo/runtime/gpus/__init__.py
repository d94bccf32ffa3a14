"""Real GPUs, through their vendors' drivers."""
