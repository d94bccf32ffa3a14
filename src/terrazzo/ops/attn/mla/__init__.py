"""Multi-head latent attention: all heads share one row for each key, which also holds its value."""
