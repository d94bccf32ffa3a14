"""`linear`: y = x @ w.T."""

__all__: list[str] = []
