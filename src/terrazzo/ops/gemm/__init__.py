"""`linear`: y = x @ w.T."""
