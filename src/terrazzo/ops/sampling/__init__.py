"""From logits to tokens: penalties, filters, the draw, and log-probabilities."""
